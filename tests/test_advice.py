"""Refusals and their remedies. `refused` also pastes each remedy in the suite, and expects progress."""

import numpy as np
import pytest

import graphs
from advice import printed_overrides
from conftest import refused, run
from graphs import noise
from trtflow.backends.tensorrt import library

on_rtx = pytest.mark.skipif(library.find(None).name != "rtx", reason="is about TensorRT-RTX")
CPU = "backend=onnxruntime"


def cured(*words):
    """Pastes once, and gives what it pasted. The run must then end well."""
    pasted = printed_overrides(refused(*words))
    assert run(*words, *pasted).status != "failed"
    return pasted


def pyramid(height="height", width="width"):
    return graphs.write(
        f"""(float[1,1,{height},{width}] x) => (float[1,1,?,?] y) {{
            a = MaxPool<kernel_shape=[1,1], strides=[4,4]>(x)
            up = Resize(a, "", scales)
            y = Add(up, x) }}""",
        scales=np.float32([1, 1, 4, 4]),
    )


def test_a_size_that_does_not_fit_gets_the_nearest_that_does():
    words = [pyramid(), "+dims.height=[30,64,126]", "+dims.width=64", CPU, "~stages.batching"]
    assert "30 does not fit and 32 does" in refused(*words)
    assert cured(*words) == ["+dims.height=[32,64,128]"]
    assert cured(pyramid("?", "?"), "shapes.opt=x:1x1x10x7", CPU) == ["shapes.opt=x:1x1x12x8"]


@pytest.mark.parametrize("given", [[], ["+dims.batch=[1,2,4]"], ["shapes.opt=a:3x5"]])
def test_suggested_shapes_agree_with_each_other_and_with_what_is_given(given):
    model = graphs.write(
        "(float[batch,?] a, float[batch,?] b, float[?,2] c) => (float[batch,?] y) { y = Concat<axis=1>(a, b, c) }"
    )
    assert cured(model, *given, CPU, "~stages.batching")


@on_rtx
@pytest.mark.parametrize("more", [[], ["partition.enabled=true"]])
def test_a_plugin_is_not_sent_to_onnx_runtime(more):
    text = "(float[2,2] x) => (float[2,2] y) {{ h = MatMul(x, x)\n y = lab.{}(h) }}"
    shipped = refused(graphs.write(text.format("EfficientNMS_TRT")), *more)
    assert "tensorrt.library=standard" in shipped and "partition" not in shipped
    own = refused(graphs.write(text.format("Mine")), *more)
    assert "tensorrt.plugins" in own and "partition" not in own


@on_rtx
def test_a_setting_that_fails_the_build_is_named():
    words = [graphs.dense(), "+dims.batch=2", "build.refit=true", "build.sparsity=true"]
    message = refused(*words, "partition.enabled=true")
    assert printed_overrides(message) == ["build.refit=null"] and "partition" not in message


def test_partitioning_is_suggested_only_where_it_leaves_tensorrt_the_work():
    assert printed_overrides(refused(graphs.with_determinant())) == ["partition.enabled=true"]
    model = graphs.write(
        """(float[2,4] x) => (float[2,4] y) {
            q, step, zero = DynamicQuantizeLinear(x)
            p = MatMulInteger(q, w, zero)
            y = Cast<to=1>(p) }""",
        w=noise(4, 4, scale=30).astype(np.int8),
    )
    message = refused(model)
    assert "precision=int8" in message and printed_overrides(message) == [CPU]
