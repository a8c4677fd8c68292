"""An engine with a fault is never verified, and the same engine without it is."""

import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import graphs
import trtflow
from conftest import HAS_GPU, refused, run
from graphs import noise

HERE = f"backend={'tensorrt' if HAS_GPU else 'onnxruntime'}"
SWAP = """
import dataclasses, pathlib
from trtflow.artifacts import Network
def swap(network: Network) -> Network:
    return dataclasses.replace(network, path=pathlib.Path("wrong.onnx").absolute())
"""
WEIGHTS = noise(24, 48, scale=0.2)
ROWS = {"x": noise(64, 24)}
SPECK = np.zeros((2, 300, 300), np.float32)
SPECK[:, 40:48, 40:48] = 1
BY_TOP1 = ["precision=int8", "validate.metric=top1", "validate.metric_min=0.85"]
# Each has a graph, its weights, what the wrong one has instead, samples and overrides.
PAIRS = {
    "an inverted mask of bytes": (
        "(float[1,40,40] x) => (uint8[1,40,40] y) { s = Mul(x, k)\n m = Less(s, z)\n y = Cast<to=2>(m) }",
        {"k": 1.0, "z": 0.0},
        {"k": -1.0},
    ),
    "a small object lost": (
        "(float[1,300,300] x) => (bool[1,300,300] y) { y = Greater(x, level) }",
        {"level": 0.5},
        {"level": 1e6},
        {"x": SPECK},
    ),
    "a score inverted beside its box": (
        "(float[1,5] x) => (float[1,5] y) { s = Sigmoid(x)\n t = Mul(s, k)\n y = Add(t, b) }",
        {"k": np.float32([1, 90, 90, 90, 90]), "b": np.float32([0, 300, 300, 600, 600])},
        {"k": np.float32([-1, 90, 90, 90, 90]), "b": np.float32([1, 300, 300, 600, 600])},
    ),
    "a constant for values far from zero": (
        "(float[4,24] x) => (float[4,48] y) { h = MatMul(x, w)\n y = Add(h, b) }",
        {"w": WEIGHTS, "b": 1013.0},
        {"w": WEIGHTS * 0},
    ),
    "a constant under a wide tolerance": (
        "(float[4,24] x) => (float[4,48] y) { y = MatMul(x, w) }",
        {"w": WEIGHTS},
        {"w": WEIGHTS * 0},
        None,
        ["validate.tolerance=50"],
    ),
    "an output that noise makes NaN": (
        """(float[1,24] x) => (float[1,24] a, float[1,48] y) {
            a = Neg(x)\n h = MatMul(x, u)\n r = Sqrt(h)\n y = MatMul(r, w) }""",
        {"u": np.eye(24, dtype=np.float32), "w": WEIGHTS},
        {"w": -WEIGHTS},
    ),
    "zeros between the corners": (
        """(float[batch,24] x) => (float[batch,48] y) {
            h = MatMul(x, w)\n n = Shape<end=1>(x)\n g = Gather(k, n)\n y = Mul(h, g) }""",
        {"w": WEIGHTS, "k": np.ones(17, np.float32)},
        {"k": np.isin(np.arange(17), [1, 4, 16]).astype(np.float32)},
        None,
        ["+dims.batch=[1,4,16]"],
    ),
    "an output that the metric does not see": (
        "(float[8,24] x) => (float[8,6] y, float[8,48] z) { y = MatMul(x, u)\n z = MatMul(x, w) }",
        {"u": noise(24, 6, scale=0.2), "w": WEIGHTS},
        {"w": WEIGHTS / 2},
        ROWS,
        BY_TOP1,
    ),
    "a branch that one batch size takes": (
        """(float[batch,24] x) => (float[batch,24] y) {
            n = Shape<end=1>(x)\n is = Equal(n, size)
            y = If(is) <then_branch = t () => (float[batch,24] a) { a = Mul(x, k) },
                        else_branch = e () => (float[batch,24] b) { b = Tanh(x) }> }""",
        {"size": np.int64([77]), "k": 2.0},
        {"k": 3.0},
        None,
        ["+dims.batch=[1,8,128]", "backend=onnxruntime"],
    ),
    "a branch that one integer takes": (
        """(float[4,24] x, int64 rate) => (float[4,24] y) {
            is = Equal(rate, usual)
            y = If(is) <then_branch = t () => (float[4,24] a) { a = Mul(x, k) },
                        else_branch = e () => (float[4,24] b) { b = Tanh(x) }> }""",
        {"usual": np.int64(22050), "k": 2.0},
        {"k": 3.0},
    ),
}


def status(*words):
    try:
        return run(*words).status
    except trtflow.RunFailed as failed:
        assert failed.result.error.stage == "validate", failed
        return "failed"


@pytest.mark.parametrize("name", PAIRS)
def test_only_the_right_engine_is_verified(name):
    text, weights, wrong, samples, overrides = (*PAIRS[name], None, None)[:5]
    words = [graphs.write(text, **weights), HERE, *(overrides or ())]
    graphs.write(text, "wrong.onnx", **weights | wrong)
    Path("mine.py").write_text(SWAP)
    if samples:
        np.savez("d.npz", **samples)
        words.append("data=d.npz")
    assert status(*words) == "verified"
    assert status(*words, "+stages.swap._target_=mine.swap", "swap.before=build") == "failed"


def test_a_metric_that_cannot_tell_outputs_apart_is_refused():
    model = graphs.write("(float[8,24] x) => (float[8,1] y) { y = MatMul(x, w) }", w=noise(24, 1))
    np.savez("d.npz", **ROWS)
    assert "checks nothing" in refused(model, HERE, "data=d.npz", *BY_TOP1)


def test_what_no_input_reaches_asks_for_data_and_the_advice_works():
    model = graphs.write(
        """(float[2,24] x) => (float[2,24] y, float[2,24] "rare [0]") {
            y = Tanh(x)\n s = Mul(y, y)\n d = Sub(s, two)\n "rare [0]" = Relu(d) }""",
        two=2.0,
    )
    result = run(model, HERE)
    assert result.status == "unverified" and "data=FILE" in result.warnings[-1]
    advice = shlex.split(result.warnings[-1].rpartition("If no input can:")[2])
    assert run(model, HERE, *advice).status == "verified"


@pytest.mark.parametrize("seed", range(3))
def test_one_value_near_zero_by_chance_passes(seed):
    model = graphs.write(
        "(float[1,128] x) => (float[1,1] y) { h = MatMul(x, w)\n r = Tanh(h)\n y = MatMul(r, v) }",
        w=noise(128, 128, scale=0.1),
        v=noise(128, 1, scale=0.1),
    )
    x = noise(150, 128, seed=seed)
    values = [abs(graphs.answer({"x": row[None]})["y"].item()) for row in x]
    np.savez("d.npz", x=x[[np.argmin(values)]])
    assert run(model, HERE, "precision=fp16", "data=d.npz").status == "verified"


def test_one_value_that_is_mostly_zero_passes():
    model = graphs.write(
        "(float[batch,128] x) => (float[batch,1] y) { h = MatMul(x, w)\n s = Sub(h, b)\n y = Relu(s) }",
        w=noise(128, 1, scale=0.1),
        b=0.5,
    )
    np.savez("d.npz", x=noise(500, 128))
    assert run(model, HERE, "+dims.batch=50", "precision=fp16", "data=d.npz").status == "verified"


def test_one_of_many_logits_near_zero_by_chance_passes():
    """Like a deep network on noise: the logits differ far more than the samples move them."""
    model = graphs.write(
        "(float[32,256] x) => (float[32,1000] y) { h = Add(x, b)\n y = MatMul(h, w) }",
        b=noise(256, scale=60),
        w=noise(256, 1000, scale=0.06),
    )
    words = [model, HERE, "precision=fp16", "validate.tolerance=0.001", "convert.scales=[normal]"]
    assert run(*words).status == "verified"


@pytest.mark.slow
def test_a_yes_or_no_that_is_seldom_wrong_fails_under_every_seed():
    text = "(float[1,1] x) => (bool[1,1] y) { y = Greater(x, level) }"
    words = [graphs.write(text, level=0.0), "backend=onnxruntime"]
    graphs.write(text, "wrong.onnx", level=0.4)
    Path("mine.py").write_text(SWAP)
    words += ["+stages.swap._target_=mine.swap", "swap.before=build"]
    assert {status(*words, f"seed={seed}") for seed in range(30)} == {"failed"}


def test_an_array_that_is_not_used_is_named():
    np.savez("d.npz", x=noise(4, 32), y_true=noise(4, 24))
    result = run(graphs.dense(), "+dims.batch=4", "data=d.npz", "pipeline=build")
    assert "not used: y_true" in result.warnings[0]


@pytest.mark.parametrize("name", ["classifier", "encoder", "detector", "segmenter"])
@pytest.mark.slow
def test_mutants_that_change_a_decision_are_caught(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import mutants

    found = mutants.study(name, 80, 10)
    del sys.modules["mutants"]
    assert found["decisive caught"] == found["decisive"] > 50 and found["right refused"] == 0
