"""Kernels that start too early on TensorRT-RTX 1.6: found in the plan, cured, or kept in order."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest

import graphs
import trtflow
from conftest import run
from graphs import answer, error, noise
from trtflow.backends.tensorrt import library
from trtflow.backends.tensorrt.races import racing_kernels
from trtflow.graph.unfusing import unfuse

SHAPE = (1024, 14, 14)
pytestmark = pytest.mark.skipif(
    library.find(None).name != "rtx", reason="standard TensorRT has not shown the race"
)


def shortcuts(join="Add", count=3, **options):
    """Blocks like the first of a ResNet's stage, where two convolutions meet."""
    lines, weights = [], {"narrow": noise(256), "wide": noise(1024, scale=0.3)}
    for i in range(count):
        last = "y" if i == count - 1 else f"v{i + 1}"
        lines += [
            f"a{i} = Conv(v{i}, p{i}, narrow)\n b{i} = Relu(a{i})",
            f"c{i} = Conv(b{i}, q{i}, wide)\n d{i} = Conv(v{i}, r{i}, wide)",
            f"e{i} = {join}(c{i}, d{i})\n {last} = Relu(e{i})",
        ]
        shapes = {"p": (256, 1024, 1, 1), "q": (1024, 256, 1, 1), "r": (1024, 1024, 1, 1)}
        weights |= {f"{k}{i}": noise(*s, scale=0.025, seed=i) for k, s in shapes.items()}
    tensor, body = "float[batch,1024,14,14]", "\n".join(lines)
    return graphs.write(f"({tensor} v0) => ({tensor} y) {{ {body} }}", **options, **weights)


def plain_plan(most=1):
    """As any other tool builds it."""
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file("m.onnx")
    profile = builder.create_optimization_profile()
    profile.set_shape("v0", (1, *SHAPE), (1, *SHAPE), (most, *SHAPE))
    config.add_optimization_profile(profile)
    return bytes(builder.build_serialized_network(network, config))


def wrong_in_plain_loader(plan, runs=100):
    """In a CUDA graph through TensorRT's own API, with two inputs in turn."""
    import tensorrt_rtx as trt
    import torch

    runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    inputs = [noise(1, *SHAPE, seed=seed) for seed in (0, 1)]
    expected = [answer({"v0": each})["y"] for each in inputs]
    x, y = (torch.zeros(1, *SHAPE, device="cuda") for _ in range(2))
    context.set_input_shape("v0", x.shape)
    context.set_tensor_address("v0", x.data_ptr())
    context.set_tensor_address("y", y.data_ptr())
    stream, graph, wrong = torch.cuda.Stream(), torch.cuda.CUDAGraph(), 0
    torch.cuda.synchronize()
    assert context.execute_async_v3(stream.cuda_stream)
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        assert context.execute_async_v3(stream.cuda_stream)
    for number in range(runs):
        x.copy_(torch.from_numpy(inputs[number % 2]))
        graph.replay()
        wrong += not error(y.cpu().numpy(), expected[number % 2]) < 0.01
    return wrong


@pytest.mark.parametrize(
    ("options", "precision"),
    [({}, "fp32"), ({"join": "Mul"}, "fp16"), ({"opset": 11, "external": True}, "fp32")],
)
def test_a_plan_that_would_race_is_built_without_the_race(options, precision):
    model = shortcuts(**options)
    assert racing_kernels(plain_plan())
    result = run("pipeline=build", model, "+dims.batch=1", f"precision={precision}")
    assert not racing_kernels(result.engine.path.read_bytes())


@pytest.mark.parametrize("most", [1, 4])
def test_only_the_weights_are_left_out_of_the_search(most):
    shortcuts(count=2)
    plan = plain_plan(most)
    start, kernels = library.read_header(plan).weights_start, racing_kernels(plan)
    assert len(plan) - start > 2**23 and b"descriptors {" not in plan[start:]
    assert kernels and racing_kernels(b"of another layout" + plan) == kernels


def test_convolutions_over_one_axis_are_cured_too():
    model = graphs.write(
        """(float[1,1024,196] x) => (float[1,1024,196] y) {
            a = Conv(x, p, bias)\n b = Conv(x, q, bias)\n c = Add(a, b)\n y = Relu(c) }""",
        p=noise(1024, 1024, 1, scale=0.03),
        q=noise(1024, 1024, 1, scale=0.03, seed=1),
        bias=noise(1024),
    )
    result = run("pipeline=build", model)
    plan = result.engine.path.read_bytes()
    assert b"/unfused" in plan and not racing_kernels(plan)


@pytest.mark.parametrize("name", ["", "same", 'a] "b" [é'])
def test_the_cure_does_not_depend_on_the_names_of_nodes(name):
    model = shortcuts(count=2)
    proto = onnx.load("m.onnx")
    for number, node in enumerate(proto.graph.node):
        node.name = f"{name}{number}" if "é" in name else name
    onnx.save(proto, "m.onnx")
    result = run("pipeline=build", model, "+dims.batch=[1,2,4]")
    assert not racing_kernels(result.engine.path.read_bytes())


@pytest.mark.parametrize("opset", [11, 18])
def test_unfusing_keeps_the_function_and_its_broadcasting(opset):
    graphs.write(
        "(float[2,3,4] a, float[3,1] b) => (float[2,3,4] y) { y = Sub(a, b) }", opset=opset
    )
    model = onnx_ir.load("m.onnx")
    for _ in range(2):
        assert unfuse(model, ["[ONNX Layer: to_y]"]) == 1
    onnx_ir.save(model, "unfused.onnx")
    inputs = {"a": noise(2, 3, 4), "b": noise(3, 1)}
    assert np.array_equal(answer(inputs, "unfused.onnx")["y"], answer(inputs)["y"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("join", ["Add", "Sub"])
def test_a_verified_plan_is_right_in_a_plain_loader(join, precision):
    result = run(shortcuts(join), "+dims.batch=1", f"precision={precision}")
    assert (result.status, result.validation.held_back) == ("verified", 0)
    assert wrong_in_plain_loader(result.engine.path.read_bytes()) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["graph", "no graphs", "failed capture", "on the GPU"])
def test_another_tools_plan_is_kept_in_order(way, monkeypatch):
    import torch

    shortcuts()
    if way == "failed capture":
        monkeypatch.setattr("trtflow.runtime.slot.capture", lambda *_, **__: None)
    inputs = [noise(batch, *SHAPE, seed=seed) for batch in (1, 2) for seed in (0, 1)]
    expected = [answer({"v0": x})["y"] for x in inputs]
    options = {"max_graphs": 0} if way == "no graphs" else {}
    with trtflow.load(plain_plan(most=2), **options) as engine:
        for number in range(240):
            which = number % 2 + number // 40 % 2 * 2
            if way == "on the GPU":
                got = engine(torch.from_numpy(inputs[which]).cuda())["y"]
                got = torch.from_dlpack(got).cpu().numpy()
            else:
                got = engine(inputs[which])["y"]
            assert error(got, expected[which]) < 5e-3


@pytest.mark.gpu
def test_a_plan_that_races_is_not_verified():
    Path("mine.py").write_text("""
from trtflow.artifacts import Plan
def swap(plan: Plan, *, path: str) -> Plan:
    return type(plan)(**vars(plan) | {"path": type(plan.path)(path).absolute()})
""")
    model = shortcuts()
    Path("plain.plan").write_bytes(plain_plan())
    swap = ["+stages.swap._target_=mine.swap", "swap.after=build", "swap.path=plain.plan"]
    result = run(model, "+dims.batch=1", *swap)
    if int(result.environment["gpu_capability"].removeprefix("sm")) < 90:
        pytest.skip("kernels never start early on this GPU")
    assert result.status == "unverified" and "Build it again" in result.warnings[-1]
