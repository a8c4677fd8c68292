import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphs
import trtflow
from conftest import HAS_GPU, QUICK, RIGHT, refused, run
from graphs import answer, error, noise
from trtflow.partition import cuts

ON = ["partition.enabled=true", "+dims.batch=[1,4,8]"]


def layout(result):
    return [(part.backend, *part.nodes) for part in result.partition]


def selecting():
    """How many rows reach the second product depends on the data."""
    return graphs.write(
        """(float[batch,300,8] x) => (float[?,4] y) {
            h = MatMul(x, a)
            rows = Reshape(h, flat)
            first = Gather<axis=1>(rows, zero)
            high = Greater(first, limit)
            at = NonZero(high)
            list = Squeeze(at, axes)
            picked = Gather(rows, list)
            y = MatMul(picked, b) }""",
        a=np.eye(8, dtype=np.float32),
        b=noise(8, 4),
        flat=[-1, 8],
        zero=0,
        limit=1.5,
        axes=[0],
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_refused_node_runs_between_two_engines(precision):
    result = run(graphs.with_determinant(), *ON, f"precision={precision}", *QUICK)
    assert [part.backend for part in result.partition] == ["tensorrt", "onnxruntime", "tensorrt"]
    assert list(result.partition[1].refused) == ["to_det"]
    assert (result.status, result.engine.path.name) == (RIGHT, "model.bundle")
    if HAS_GPU:
        assert len(result.benchmark.main.layers) == 3
        x = noise(3, 32)
        with trtflow.load(result.folder) as engine:
            assert error(engine(x)["y"], answer({"x": x})["y"]) < 0.01
            with pytest.raises(ValueError, match="1x32 to 8x32"):
                engine(noise(9, 32))
            on_gpu = pytest.importorskip("torch").from_numpy(x).cuda()
            assert error(engine(on_gpu)["y"].cpu().numpy(), answer({"x": x})["y"]) < 0.01


@pytest.mark.slow
def test_a_bundle_with_several_profiles_sweeps_and_is_logged(server):
    profiles = "profiles=[{dims:{batch:[1,4,8]}},{dims:{batch:1}}]"
    words = [graphs.with_determinant(), ON[0], profiles, f"tracking.uri={server}"]
    results = trtflow.sweep([*words, "precision=fp32,fp16", *QUICK], quiet=True)
    assert [result.status for result in results] == [RIGHT] * 2
    stored = run("pipeline=inspect", f"engine={results[1].mlflow.model_uri}", words[-1])
    assert stored.description.facts["part 1"].startswith("on onnxruntime")


def test_a_model_that_builds_whole_stays_a_plain_engine():
    assert run(graphs.dense(), *ON).engine.path.name == "model.engine"


def test_small_parts_and_dumps():
    result = run(
        graphs.with_determinant(),
        *ON,
        "partition.min_subgraph_size=3",
        "partition.dump_subgraphs=true",
    )
    assert layout(result) == [
        ("tensorrt", "to_h", "to_r", "to_m"),
        ("onnxruntime", "to_det", "to_t", "to_y"),
    ]
    (dumped,) = (result.folder / "subgraphs").iterdir()
    assert [node.op_type for node in onnx.load(dumped).graph.node] == ["MatMul", "Relu", "Reshape"]
    assert "backend=onnxruntime" in refused(
        graphs.with_determinant(), *ON, "partition.min_subgraph_size=9"
    )


def test_sizes_at_a_cut_that_depend_on_the_data():
    result = run(selecting(), *ON)
    assert result.status == RIGHT
    if result.partition:  # standard TensorRT has NonZero
        assert layout(result)[-1] == ("tensorrt", "to_list", "to_picked", "to_y")
    if HAS_GPU:
        with trtflow.load(result.folder) as engine:
            for x in (
                noise(2, 300, 8),
                noise(2, 300, 8) - 9,
                noise(8, 300, 8) + 9,
            ):  # some, none, all
                np.testing.assert_allclose(
                    engine(x)["y"], answer({"x": x})["y"], rtol=1e-2, atol=2e-2
                )


def test_a_node_that_only_the_builder_refuses_and_the_limit_on_rounds():
    """TensorRT-RTX parses fp32 attention, and then fails to build it without naming the node."""
    text = """(float[batch,2,4,8] x) => (float[batch,2,4,8] y) {
        a = Relu(x)
        b = Attention(a, a, a)
        c = Tanh(b)
        s = Slice(c, zero, four, last)
        d = Det(s)
        e = Unsqueeze(d, axes)
        y = Add(c, e) }"""
    model = graphs.write(text, opset=23, zero=[0], four=[4], last=[3], axes=[2, 3])
    result = run(model, *ON)
    assert result.status == RIGHT
    if "RTX" in result.engine.library:
        assert [name for part in result.partition for name in part.refused] == ["to_b", "to_d"]
        hurried = run(model, *ON, "+ort.trt_max_partition_iterations=1")
        assert layout(hurried) == [
            ("onnxruntime", "to_a", "to_b", "to_c", "to_s", "to_d"),
            ("tensorrt", "to_e", "to_y"),
        ]


@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.integers(0, 99), st.booleans()), min_size=1, max_size=12
    ),
    st.integers(1, 3),
)
def test_parts_cover_the_graph_in_a_valid_order(steps, least):
    values, nodes = [ir.val("x", ir.DataType.FLOAT)], []
    for first, second, is_refused in steps:
        inputs = [values[first % len(values)], values[second % len(values)]]
        nodes.append(ir.node("Add", inputs, name=f"{'no' if is_refused else 'ok'}{len(nodes)}"))
        nodes[-1].outputs[0].dtype = ir.DataType.FLOAT
        values.append(nodes[-1].outputs[0])
    graph = ir.Graph(values[:1], [value for value in values if not value.uses()], nodes=nodes)
    parts = cuts.cut(graph, {node.name for node in nodes if node.name.startswith("no")}, least)
    assert sorted(node.name for part in parts for node in part.own) == sorted(
        node.name for node in nodes
    )
    known = {values[0]}
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        assert known >= {*part.inputs} and (
            following is None or following.on_tensorrt != part.on_tensorrt
        )
        assert not part.on_tensorrt or (
            len(part.own) >= least and all("ok" in node.name for node in part.own)
        )
        known |= {*part.outputs}
    assert known >= {*graph.outputs}
    # No fewer engines will do than the most runs of accepted nodes along one path.
    runs = {None: (0, False)}
    for node in nodes:
        ok = "ok" in node.name
        before = [runs[value.producer()] for value in node.inputs]
        runs[node] = (max(count + (ok and not was_ok) for count, was_ok in before), ok)
    assert least > 1 or sum(part.on_tensorrt for part in parts) <= max(runs.values())[0] + 1


@pytest.mark.gpu
def test_a_bundle_tunes():
    result = run("pipeline=tune", graphs.with_determinant(), *ON, *QUICK)
    assert (result.status, result.engine.path.name) == ("verified", "model.bundle")
    assert result.metrics["tune.trials"] >= 3
    with trtflow.load(result.folder) as engine:
        for x in (noise(rows, 32) for rows in (1, 3, 8)):
            assert error(engine(x)["y"], answer({"x": x})["y"]) < 0.01


def test_other_samples_give_the_cuts_other_ranges():
    model, engines = selecting(), set()
    for shift in (0, 9):
        np.savez("d.npz", x=noise(8, 300, 8) + shift)
        engines.add(run(model, *ON, "data=d.npz", "pipeline=build").engine.sha256)
    assert len(engines) == 2 or "RTX" not in run(model, *ON, "pipeline=build").engine.library
