import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphs
import trtflow
from conftest import HAS_GPU, RIGHT, refused, run
from graphs import answer, error, noise
from trtflow.graph.rounding import rounding_session
from trtflow.precision import conversion, ranges
from trtflow.precision.request import Request

FP16 = ["precision=fp16", "+dims.batch=[1,2,4]"]


def kept(result):
    return {each.node for each in result.conversion.kept}


def graph_of(*words):
    return onnx.load(run("pipeline=build", "backend=onnxruntime", *words).engine.path).graph


def operators(graph):
    return [node.op_type for node in graph.node]


def test_plain_graph_has_casts_only_at_its_ends():
    result = run(graphs.dense(), *FP16)
    assert result.status == RIGHT and 0 < result.validation.error < 0.01
    assert result.conversion.weights == result.conversion.arithmetic == {"fp16": 1}
    graph = graph_of(graphs.dense(), *FP16)
    assert operators(graph) == ["Cast", "MatMul", "Tanh", "MatMul", "Cast"]
    assert [(v.name, v.type.tensor_type.elem_type) for v in (*graph.input, *graph.output)] == [
        ("x", 1),
        ("y", 1),
    ]


def test_normalization_stays_fp32_whatever_the_samples_show(work):
    np.savez("quiet.npz", x=noise(8, 64))
    words = [graphs.layer_norm(0.1), *FP16, "data=quiet.npz"]
    result = run(*words)
    assert kept(result) == {
        f"to_{n}" for n in ("mean", "d", "square", "variance", "safe", "root", "unit")
    }
    loud = {"x": np.abs(noise(4, 64, scale=200))}
    converted = run("pipeline=build", "backend=onnxruntime", *words).engine.path
    assert error(rounding_session(converted, work)(loud)["y"], answer(loud)["y"]) < 0.01
    if HAS_GPU:
        with trtflow.load(result.engine.path) as engine:
            assert error(engine(loud)["y"], answer(loud)["y"]) < 0.01


def test_large_and_tiny_values_stay_fp32_and_are_named():
    text = "(float[batch,8] x) => (float[batch,8] y) { t = Tanh(x)\n s = Mul(t, up)\n u = Mul(s, down)\n y = Sin(u) }"
    for factor in (3e5, 1e-7):
        result = run(graphs.write(text, up=factor, down=1 / factor), *FP16)
        assert kept(result) == {"to_s", "to_u"} and result.status == RIGHT


def test_random_samples_cover_pixels_and_real_ones_narrow_it():
    model = graphs.write(
        "(float[batch,8] x) => (float[batch,8] y) { s = Mul(x, x)\n y = Add(s, s) }"
    )
    assert "to_y" in kept(run(model, *FP16))
    np.savez("real.npz", x=noise(8, 8))
    assert not kept(run(model, *FP16, "data=real.npz"))


def test_attention_mask_keeps_softmax_in_fp16_with_no_nan():
    result = run(graphs.embedding(), *FP16, "+dims.length=[1,5,9]")
    assert result.status == RIGHT and not {"to_t", "to_p"} & kept(result)


def test_a_masked_logit_that_is_an_output_is_not_clamped():
    bias = np.where(np.arange(32) < 3, -1e9, 0).astype(np.float32)
    model = graphs.write(
        "(float[batch,32] x) => (float[batch,32] y) { t = Tanh(x)\n y = Add(t, b) }", b=bias
    )
    assert kept(run(model, *FP16)) == {"to_y"}


def test_sizes_are_not_computed_in_fp16():
    model = graphs.write(
        """(float[batch,4099] x) => (float[batch,4099] y, int64[2] n) {
        y = Relu(x)
        s = Shape(x)
        f = Cast<to=1>(s)
        h = Mul(f, one)
        n = Cast<to=7>(h) }""",
        one=1.0,
    )
    assert "to_h" in kept(run(model, *FP16))


def test_casts_and_both_branches_of_an_if_are_converted():
    model = graphs.write(
        """(float[4,8] x, bool flag) => (float[4,8] y) {
            h = MatMul(x, w)
            over = Less(x, zero)
            gate = Cast<to=1>(over)
            y = If(flag) <then_branch = a () => (float[4,8] p) { p = Mul(h, gate) },
                          else_branch = b () => (float[4,8] q) { q = Add(h, gate) }> }""",
        w=noise(8, 8),
        zero=0.0,
    )
    result = run(model, "precision=fp16")
    assert result.conversion.arithmetic == {"fp16": 1} and result.status == RIGHT
    branches = next(
        node for node in graph_of(model, "precision=fp16").node if node.op_type == "If"
    ).attribute
    assert [operators(branch.g) for branch in branches] == [["Mul"], ["Add"]]


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_overflow_is_seen_though_the_cpu_provider_hides_it(backend, work):
    graphs.layer_norm(100)
    (work / "naive.py").write_text("""
import dataclasses, onnx_ir
from trtflow.artifacts import Context, Network
from trtflow.graph import casting, io, shapes
def convert(network: Network, context: Context) -> Network:
    model = io.load(network.path)
    shapes.infer_types(model)
    casting.lower(model, onnx_ir.DataType.FLOAT16, ())
    return dataclasses.replace(network, path=io.save(model, context.folder / "half.onnx"), precision="fp16")
""")
    message = refused(
        "model=m.onnx", *FP16, f"backend={backend}", "stages.convert._target_=naive.convert"
    )
    assert message.startswith("validate:") and 'output "y"' in message


STEPS = [
    "Relu({0})",
    "Tanh({0})",
    "Add({0}, {1})",
    "Mul({0}, {1})",
    "MatMul({0}, w)",
    "Transpose({0})",
]
STEPS += ["Mul({0}, big)", "Cast<to=1>({0})", "Softmax({0})", "Identity({0})"]


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)),
        min_size=1,
        max_size=5,
    )
)
def test_any_graph_converts_to_a_valid_finite_one_with_no_needless_cast(tmp_path_factory, steps):
    folder, names, lines = tmp_path_factory.mktemp("graph"), ["x"], []
    for step, first, second in steps:
        lines.append(
            f"v{len(lines)} = {step.format(names[first % len(names)], names[second % len(names)])}"
        )
        names.append(f"v{len(lines) - 1}")
    outputs = dict.fromkeys([names[-1], names[1]])
    text = f"(float[8,8] x) => ({', '.join(f'float[8,8] {n}' for n in outputs)}) {{ {chr(10).join(lines)} }}"
    graphs.write(text, folder / "m.onnx", w=noise(8, 8), big=3000.0)
    inputs = {"x": noise(8, 8, seed=5)}
    conversion.convert(
        folder / "m.onnx",
        folder / "h.onnx",
        ranges.measure(folder / "m.onnx", [(inputs, False)], folder),
        "real",
        Request("fp16"),
    )
    onnx.checker.check_model(folder / "h.onnx", full_check=True)
    nodes = onnx.load(folder / "h.onnx").graph.node
    casts = {
        node.output[0]: node.input[0]
        for node in nodes
        if node.op_type == "Cast" and node.output[0] not in outputs
    }
    assert not casts.keys() & casts.values() and len(set(casts.values())) == len(casts)
    got, right = (
        rounding_session(folder / "h.onnx", folder)(inputs),
        answer(inputs, folder / "m.onnx"),
    )
    for name in outputs:
        assert got[name].dtype == np.float32 and np.isfinite(got[name]).all()
        assert "Softmax({0})" in [step[0] for step in steps] or error(got[name], right[name]) < 0.02
