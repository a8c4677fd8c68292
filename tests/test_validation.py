import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
from conftest import QUICK, RIGHT, refused, run
from graphs import answer, noise
from trtflow.artifacts import OutputError
from trtflow.measure.budget import Budget
from trtflow.measure.errors import Tally

RANGE = "+dims.batch=[1,4,8]"


def judged(got, reference):
    tally = Tally("y")
    tally.add(
        np.asarray(got), np.asarray(reference), 0, [f"row {i}" for i in range(len(reference))]
    )
    return tally.result()


def blurred(values, by=1.5e-3):
    return values + noise(*values.shape, seed=9) * by * np.sqrt(np.mean(values**2))


def test_the_worst_sample_counts_and_is_named():
    right = noise(50, 64)
    got = right.copy()
    got[17] *= 1.1
    found = judged(got, right)
    assert found.worst_sample == "row 17" and found.error == pytest.approx(0.1, rel=1e-3)
    assert found.cosine == pytest.approx(1) and found.max_abs == pytest.approx(
        0.1 * abs(right[17]).max(), rel=1e-3
    )


def test_a_value_near_zero_by_chance_is_not_judged_with_dead_channels():
    right = noise(1, 16, 384, scale=0.4)
    right[..., :3], right[0, 0, 3] = 1e-8, 2e-6  # as MiniLM's outputs are
    got = right.copy()
    got[0, 0, 3] += 0.004
    assert judged(got, right).error < 0.001


def test_large_values_do_not_mask_ruined_small_ones():
    boxes = np.concatenate(
        [np.abs(noise(1, 4, 200, scale=400)), np.abs(noise(1, 1, 200, scale=0.3))], 1
    )
    no_scores = boxes * np.array([1, 1, 1, 1, 0])[:, None]
    logits = noise(2, 40)
    logits[:, 7] = -1e9
    shuffled = np.where(logits < -1e8, logits, logits[::-1])
    mostly_masked = np.where(np.arange(40) < 35, np.float32(-1e4), noise(2, 40))
    for got, right in [
        (no_scores, boxes),
        (boxes, no_scores),
        (shuffled, logits),
        (mostly_masked + 0.1, mostly_masked),
    ]:
        assert judged(got, right).relative_l2 < 0.002 < 0.05 < judged(got, right).error


@pytest.mark.parametrize("scale", [1e-4, 1, 300])
@pytest.mark.parametrize("shape", [(300, 1), (300, 2), (64, 1000), (4, 16, 96), (2, 3, 32, 32)])
def test_ordinary_rounding_passes(shape, scale):
    right = noise(*shape, scale=scale)
    assert judged(blurred(right), right).error < 0.01
    if shape[-1] > 2:
        assert judged(np.maximum(blurred(right), 0), np.maximum(right, 0)).error < 0.01


def test_zeros_nan_and_shapes():
    zeros, odd = np.zeros((2, 32)), noise(2, 32)
    assert judged(zeros + 1e-7, zeros).error < 1e-3 < 1 < judged(zeros + 1, zeros).error
    odd[0, :2] = np.nan, -np.inf
    assert judged(odd, odd).error == 0
    assert "2 new NaN" in judged(odd, noise(2, 32)).problem
    assert "shape" in judged(zeros[:, :3], zeros).problem
    assert judged([[2**60 + 1]], [[2**60]]).error == 1


@pytest.mark.parametrize("gap", [1e-5, 0.5])
def test_a_near_tie_passes_and_a_wrong_choice_fails(gap):
    model = graphs.write(
        """(float[2,6] x) => (int64[2] best, float[2,2] boxes) {
            s = Add(x, x)
            best = ArgMax<axis=1, keepdims=0>(s)
            top, at = TopK(s, two)
            boxes = Gather(table, at) }""",
        two=[2],
        table=np.arange(6, dtype=np.float32) * 100,
    )
    Path("skew.py").write_text(
        """
import dataclasses, onnx
from trtflow.artifacts import Context, Network
def convert(network: Network, context: Context) -> Network:
    model = onnx.load(network.path)
    model.graph.node[0].input[1] = "more"
    model.graph.node.insert(0, onnx.helper.make_node("Add", ["x", "nudge"], ["more"]))
    model.graph.initializer.append(onnx.helper.make_tensor("nudge", 1, [6], [0, GAP * 3, 0, 0, 0, 0]))
    onnx.save(model, context.folder / "skew.onnx")
    return dataclasses.replace(network, path=context.folder / "skew.onnx")
""".replace("GAP", str(gap))
    )
    np.savez("d.npz", x=np.float32([[1 + gap, 1, 0.2, 0, 0, 0]] * 2))
    words = [model, "data=d.npz", "stages.convert._target_=skew.convert"]
    if gap < 0.01:
        assert run(*words).status == RIGHT
    else:
        assert '"best"' in refused(*words)


def test_real_rows_are_cut_into_batches_that_reach_every_corner():
    np.savez("d.npz", x=noise(41, 32).astype(np.float64), labels=np.arange(41))
    validation = run(graphs.dense(), RANGE, "data=d.npz").validation
    real = [case for case in validation.cases if not case.generated]
    assert validation.data == "real"
    assert sum(case.shapes["x"][0] * case.calls for case in real) == 41
    assert {case.corner for case in real} == {"min", "opt", "max"}


def test_samples_keep_their_own_lengths_and_other_corners_are_generated():
    Path("d").mkdir()
    for length in (3, 7):
        np.savez(f"d/{length}.npz", ids=np.arange(length), mask=np.ones(length, bool))
    words = [graphs.embedding(), "+dims.batch=1", "data=d"]
    cases = run(*words, "+dims.length=[2,7,9]").validation.cases
    assert [(case.shapes["ids"][1], case.generated) for case in cases[:4]] == [
        (3, False),
        (7, False),
        (2, True),
        (9, True),
    ]
    assert "+dims.length=[3,7,7]" in refused(*words)
    assert "no profile holds 7.npz" in refused(*words, "+dims.length=[2,3,4]")


def test_every_form_of_the_same_samples_gives_the_same_result():
    x, model = noise(8, 32), graphs.dense()
    np.save("plain.npy", x)
    np.savez_compressed("odd.npz", x=np.asfortranarray(x.astype(">f8")))
    Path("sets/test_data_set_0").mkdir(parents=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(x), "sets/test_data_set_0/input_0.pb")
    Path("feed.py").write_text(
        "import numpy\ndef rows():\n    yield {'x': numpy.load('plain.npy')}"
    )
    forms = ("plain.npy", "odd.npz", "sets", "feed.rows")
    assert (
        len(
            {run(model, RANGE, "precision=fp16", f"data={form}").validation.error for form in forms}
        )
        == 1
    )


def test_bad_data_is_refused_before_the_build():
    np.savez("names.npz", X=noise(4, 32))
    np.savez("pickled.npz", x=np.array([{}], object))
    np.savez("wide.npz", x=noise(4, 33))
    np.savez("huge.npz", x=np.full((4, 32), 1e300))
    Path("cut.npz").write_bytes(Path("wide.npz").read_bytes()[:99])
    for name, message in {
        "names": "X [4, 32]",
        "pickled": "pickled",
        "wide": "4x33",
        "huge": "can't hold",
        "cut": "cannot read",
        "gone": "no file",
    }.items():
        error = refused(graphs.dense(), RANGE, f"data={name}.npz")
        assert error.startswith("profile:") and message in error


def test_expected_outputs_are_the_reference():
    model, x = graphs.dense(), noise(13, 32)
    y = answer({"x": x})["y"]
    np.savez("d.npz", x=x, y=y)
    assert run(model, RANGE, "data=d.npz").validation.reference == "data"
    y[11] *= 2
    np.savez("d.npz", x=x, y=y)
    assert "row 11 of d.npz" in refused(model, RANGE, "data=d.npz")


@pytest.mark.gpu
def test_expected_outputs_serve_a_model_that_onnxruntime_cannot_run():
    model, x = (
        graphs.write("(int64[batch,4] x) => (int64[batch,4] y) { y = Neg(x) }"),
        np.arange(52).reshape(13, 4),
    )
    proto = onnx.load("m.onnx")
    proto.opset_import.add(domain="ai.onnx.ml", version=99)
    onnx.save(proto, "m.onnx")
    np.savez("d.npz", x=x, y=-x)
    assert run(model, RANGE, "data=d.npz").status == "verified"
    np.savez("d.npz", x=x[:4], y=-x[:4])
    assert run(model, RANGE, "data=d.npz").status == "unverified"
    assert "expected outputs" in refused(model, RANGE)


def test_metrics():
    Path("mine.py").write_text(
        "def gap(outputs, reference):\n    return abs(outputs['logits'] - reference['logits']).max()"
    )
    assert (
        run(
            "precision=fp16", "validate.metric=cosine", "validate.metric_min=0.999"
        ).validation.metric_value
        > 0.999
    )
    assert "mine.gap is" in refused(
        "precision=fp16", "validate.metric=mine.gap", "validate.metric_max=1e-9"
    )


@pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("tensorrt", marks=pytest.mark.gpu)]
)
def test_verify_from_a_moved_folder(backend):
    np.savez("d.npz", x=noise(13, 32))
    built = run(
        "pipeline=build",
        graphs.dense(),
        RANGE,
        "precision=fp16",
        "data=d.npz",
        f"backend={backend}",
    )
    shutil.move(built.folder, "moved")
    before = {file: file.read_bytes() for file in Path("moved").glob("model.*")}
    verify = ["pipeline=verify", "engine=moved", *QUICK]
    result = run(*verify)
    assert (result.status, result.validation.data) == ("verified", "real") and result.benchmark
    Path("m.onnx").rename("elsewhere.onnx")
    assert "model=PATH" in refused(*verify)
    assert "another one" in refused(*verify, graphs.dense("other.onnx", seed=1))
    Path("d.npz").rename("moved/d.npz")
    assert run(*verify, "model=elsewhere.onnx").status == "verified"
    np.savez("moved/d.npz", x=noise(14, 32))
    assert "data=PATH" in refused(*verify, "model=elsewhere.onnx")
    other = ["model=elsewhere.onnx", "data=moved/d.npz", "recall.other_data=true"]
    assert refused(*verify, *other, "validate.tolerance=1e-9").startswith("validate:")
    assert before == {file: file.read_bytes() for file in Path("moved").glob("model.*")}


def test_samples_on_which_the_model_gives_only_nan_check_nothing():
    np.savez("d.npz", x=np.full((8, 32), np.nan))
    words = [graphs.dense(), "+dims.batch=[1,4,8]", "backend=onnxruntime"]
    assert "only NaN" in refused(*words, "data=d.npz")


def test_shapes_to_time_are_checked_before_the_build():
    error = refused(graphs.dense(), "+dims.batch=[1,4,8]", "benchmark.shapes=[x:64x32]")
    assert error.startswith("profile: benchmark.shapes") and "1x32 to 8x32" in error


def test_no_sample_or_expected_output_is_dropped_in_silence():
    words, x = [graphs.dense(), "+dims.batch=1"], noise(4, 32)
    np.savez("named.npz", x=x, files=np.array(["a.jpg", "b.jpg", "c.jpg", "d.jpg"], object))
    assert run(*words, "data=named.npz").status == RIGHT
    np.savez("capital.npz", x=x, Y=np.zeros((4, 24)))
    assert 'name it "y"' in refused(*words, "data=capital.npz")
    Path("d/hard/night").mkdir(parents=True)
    np.savez("d/easy.npz", x=x, y=answer({"x": x})["y"])
    np.savez("d/hard/night/1.npz", x=x, y=-answer({"x": x})["y"])
    assert "hard/night/1.npz" in refused(*words, "data=d")


def test_a_near_miss_is_not_rounded_to_its_bound():
    budget = Budget(0.01, "cosine", metric_min=1)
    assert budget.metric_breach(0.99999996) == "cosine is 0.99999996, under 1"
    assert replace(budget, metric_min=0.9999999).metric_breach(0.5).endswith("under 0.9999999")
    miss = OutputError("y", 0.010002, 0, 0, 1, "row 0")
    assert "an error of 0.010002, over 0.01," in budget.breach(miss)
