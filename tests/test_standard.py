"""Standard TensorRT, as far as it can be checked without its libraries and a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphs
import tensorrt_names
from conftest import RIGHT, refused, run
from graphs import answer, error, noise
from trtflow import TrtflowError
from trtflow.artifacts import Library, Profile, Profiles, Range
from trtflow.backends.tensorrt import dla, library
from trtflow.graph import io
from trtflow.graph.rounding import rounding_session
from trtflow.precision import ranges
from trtflow.precision.conversion import convert
from trtflow.precision.request import Request

FACTORIES = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL getNvOnnxParserVersion
getBuilderPluginRegistry getPluginRegistry initLibNvInferPlugins"""
# library.py asks for these only where they exist.
ONLY_RTX = {
    "ComputeCapability",
    "ComputeCapability.__members__",
    "DynamicShapesKernelSpecializationStrategy",
    "IBuilderConfig.num_compute_capabilities",
    "IBuilderConfig.set_compute_capability",
    "IExecutionContext.is_stream_capturable",
    "IRuntimeConfig.dynamic_shapes_kernel_specialization_strategy",
    "IRuntimeConfig.set_runtime_cache",
}
AFTER_10_3 = {
    "HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY",
    "PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10",
    "ICudaEngine.create_runtime_config",
    "IRuntimeConfig.set_execution_context_allocation_strategy",
}
BEFORE_11 = {"BuilderFlag.FP16", "BuilderFlag.PREFER_PRECISION_CONSTRAINTS"}


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
@pytest.mark.parametrize(
    ("package", "major", "guarded"),
    [
        ("tensorrt-cu12-bindings==10.3.0", 10, AFTER_10_3),
        ("tensorrt-cu13-bindings<11", 10, set()),
        ("tensorrt-cu13-bindings<12", 11, BEFORE_11),
    ],
)
def test_the_real_bindings_have_every_name_that_is_used(package, major, guarded):
    """They import over libraries that have only the functions that they link to."""
    pytest.importorskip("uv")
    install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--no-deps", "--target", "site"]
    subprocess.run([*install, "--python", sys.executable, package], check=True)
    Path("empty.c").write_text("".join(f"void {name}(void) {{}}" for name in FACTORIES.split()))
    subprocess.run(["cc", "-shared", "-fPIC", "empty.c", "-o", "empty.so"], check=True)
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        shutil.copy("empty.so", f"site/lib{name}.so.{major}")
    printed = subprocess.check_output(
        [sys.executable, tensorrt_names.__file__, "tensorrt_bindings"],
        env=os.environ | {"PYTHONPATH": "site", "LD_LIBRARY_PATH": "site"},
    )
    found = json.loads(printed)
    assert found["used"] > 100 and set(found["lacking"]) == ONLY_RTX | guarded


def converted(precision, **asked):
    graphs.write(
        """(float[2,16,8,8] x) => (float[2,16,1,1] y) {
            stem = Conv(x, a)
            active = Relu(stem)
            pool = MaxPool<kernel_shape=[2,2]>(active)
            inner = Conv(pool, b)
            main = Conv(inner, a)
            shortcut = Conv(pool, a)
            first = Add(shortcut, main)
            block = Relu(first)
            again = Conv(block, b)
            second = Add(again, block)
            y = GlobalAveragePool(second) }""",
        a=noise(16, 16, 1, 1, scale=0.25),
        b=noise(16, 16, 1, 1, scale=0.25) * np.float32([1e-6, *[1] * 15]).reshape(16, 1, 1, 1),
    )
    inputs = {"x": noise(2, 16, 8, 8)}
    seen = ranges.measure(Path("m.onnx"), [(inputs, False)], Path())
    peaks = {name: each.high for name, each in seen.items()}
    convert(Path("m.onnx"), Path("q.onnx"), seen, "real", Request(precision, **asked), peaks)
    got = rounding_session(Path("q.onnx"), Path())(inputs)["y"]
    assert error(got, answer(inputs)["y"]) < 0.1
    return io.load(Path("q.onnx")).graph


def rounded_operands(graph):
    return {
        (user.name, index)
        for node in graph
        if node.op_type == "DequantizeLinear"
        for user, index in node.outputs[0].uses()
        if user.op_type != "Conv"
    }


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_pairs_are_in_fp16_and_take_in_residuals_and_pools(precision):
    graph = converted(precision, fuses_pairs=True)
    pools = {("to_pool", 0), ("to_y", 0)} if precision == "int8" else set()
    assert rounded_operands(graph) == {("to_first", 0), ("to_second", 1), *pools}
    casts = [node for node in graph if node.op_type == "Cast"]
    assert [(n.inputs[0].name, n.outputs[0].name) for n in casts] == [
        ("x", "x/f16"),
        ("y/f32", "y"),
    ]
    scales = [n.inputs[1].const_value.numpy() for n in graph if n.op_type == "QuantizeLinear"]
    assert all(each.dtype == np.float16 and (each > 0).all() for each in scales)


def test_a_pinned_residual_and_tensorrt_rtx_get_no_further_pairs():
    pinned = converted("int8", fuses_pairs=True, pins={"fp32": ("to_second",)})
    assert ("to_second", 1) not in rounded_operands(pinned)
    assert not rounded_operands(converted("int8"))


def test_a_node_that_parses_but_has_no_kernel_stays_higher():
    model = graphs.write(
        "(float[1,4,4,4] x) => (float[1,4,8,8] y) { a = Conv(x, w)\n y = ConvTranspose<strides=[2,2]>(a, up) }",
        w=noise(4, 4, 1, 1),
        up=noise(4, 4, 2, 2),
    )
    result = run(model, "precision=bf16")
    assert result.status == RIGHT and [each.node for each in result.conversion.kept] == ["to_y"]


@pytest.mark.skipif(library.find(None).name != "rtx", reason="only RTX builds for other GPUs")
def test_a_precision_that_the_gpu_lacks_is_refused():
    words = [graphs.dense(), "+dims.batch=2", "pipeline=build", "precision=bf16"]
    assert "sm80 or later" in refused(*words, "build.target_gpus=[sm75,sm86]")


def test_dla_takes_one_shape_and_on_10_no_pairs():
    dla.require_precision(Library("standard", "11.4.1"), "int8")
    with pytest.raises(TrtflowError, match="no Q/DQ"):
        dla.require_precision(Library("standard", "10.3.0"), "int8")
    fixed, ranged = (Profile((Range("x", (1,), (1,), (most,)),)) for most in (1, 2))
    dla.require_one_shape(Profiles((fixed,)))
    with pytest.raises(TrtflowError, match="one shape only"):
        dla.require_one_shape(Profiles((ranged,)))


def test_the_layers_that_reached_dla_are_read_from_the_log():
    log = [
        "---------- Layers Running on DLA ----------",
        "[DlaLayer] {ForeignNode[conv...relu]}",
        "---------- Layers Running on GPU ----------",
        "[GpuLayer] POOLING: pool",
    ]
    found = dla.placement(log)
    assert dla.summary(*found.values()) == (
        "layers on DLA: {ForeignNode[conv...relu]}. On the GPU: POOLING: pool."
    )
