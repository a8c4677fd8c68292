"""Refusals and their remedies. `refused` also pastes each remedy in the suite, and expects progress."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphs
import trtflow
from advice import printed_overrides
from conftest import QUICK, refused, run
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


def test_an_empty_batch_that_does_not_fit_becomes_one_row():
    text = "(float[batch,8] x) => (float[batch,?] y) { y = Reshape(x, to) }"
    said = refused(graphs.write(text, to=[0, -1]), "+dims.batch=[0,2,3]", CPU)
    assert "[1,2,3]" in said


def test_a_length_just_under_a_strided_filter_does_not_fit():
    model = graphs.write(
        "(float[1,1,time] x) => (float[1,1,?] y) { y = Conv<strides=[320]>(x, w) }",
        w=graphs.noise(1, 1, 400),
    )
    said = refused(model, "+dims.time=[128,16000,64000]", CPU)
    assert "128 does not fit and 512 does" in said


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


def test_a_function_with_an_operators_name_is_not_taken_for_that_operator():
    Path("m.onnx").write_bytes(
        onnx.parser.parse_model(
            """<ir_version: 8, opset_import: ["": 17, "mine": 1]>
            g (float[2,3,4] x) => (float[4,3,2] y) { y = mine.Flatten(x) }
            <domain: "mine", opset_import: ["": 17]> Flatten (a) => (b) { b = Transpose(a) }"""
        ).SerializeToString()
    )
    assert run("model=m.onnx").network.outputs[0].shape == (4, 3, 2)


@on_rtx
def test_onnx_runtimes_own_convolution_is_not_taken_for_the_standard_one():
    text = "(float[1,16,8,8] x) => (float[1,16,8,8] y) { h = Conv(x, w)\n y = Relu(h) }"
    graphs.write(text, w=noise(16, 16, 1, 1))
    options = ort.SessionOptions()
    options.optimized_model_filepath = "cpu.onnx"
    ort.InferenceSession("m.onnx", options, ["CPUExecutionProvider"])
    if b"nchwc" not in Path("cpu.onnx").read_bytes():
        pytest.skip("ONNX Runtime has no blocked layout on this CPU")
    assert "(Conv): ONNX Runtime saved it for one kind of CPU" in refused("model=cpu.onnx")


def test_timing_and_cutting_use_the_samples_where_random_inputs_would_not_run():
    model = graphs.write(
        """(float[1,2,8,8] x, float[n,5] rois) => (float[n,2,1,1] y) {
            first, boxes = Split<axis=1>(rois, widths)
            flat = Squeeze(first, axis)
            rounded = Round(flat)
            image = Cast<to=7>(rounded)
            r = RoiAlign(x, boxes, image)
            d = Det(r)
            e = Unsqueeze(d, axes)
            y = Tanh(e) }""",
        widths=[1, 4],
        axis=[1],
        axes=[2, 3],
    )
    np.savez("d.npz", x=noise(1, 2, 8, 8), rois=np.float32([[0, 1, 1, 5, 6]] * 3))
    assert "generated row" in refused(model, "+dims.n=8", CPU)
    words = [model, "+dims.n=[1,4,8]", "data=d.npz"]
    assert run(*words, CPU, *QUICK).benchmark.points
    assert run(*words, "partition.enabled=true").status != "failed"


def test_a_recurrent_layer_with_lengths_builds_in_fp16():
    model = graphs.write(
        """(float[5,2,3] x, int32[2] lengths) => (float[5,1,2,4] y) {
            y = GRU<hidden_size=4>(x, w, r, "", lengths) }""",
        w=noise(1, 12, 3),
        r=noise(1, 12, 4),
    )
    assert run(model, "precision=fp16").status != "failed"


@on_rtx
def test_a_node_that_the_parser_refuses_without_naming_it_is_found():
    model = graphs.write(
        """(float[4,3] x, int64[4,3] at) => (float[4,3] y) {
            h = Relu(x)\n s = ScatterElements<reduction="add">(h, at, x)\n y = Tanh(s) }"""
    )
    assert "to_s (ScatterElements)" in refused(model)


def test_an_input_shorter_than_a_filter_gets_a_size_that_fits():
    text = "(float[1,1,n] x) => (float[1,1,?] y) { y = Conv<strides=[5]>(x, w) }"
    words = [graphs.write(text, w=noise(1, 1, 14)), "+dims.n=[1,40,80]"]
    assert cured(*words) == ["+dims.n=[16,40,80]"]


def test_a_name_that_pytorch_gives_a_dimension_and_hydra_can_not_read():
    assert "can't be a key" in refused(graphs.dense(), "+dims.input.1_dynamic_axes_1=2")


def test_an_opset_that_no_runtime_reads_is_pointed_to_the_converter():
    text = "(float[2,16] x) => (float[2,16] y) { y = Add<broadcast=1>(x, b) }"
    assert "onnx.version_converter" in refused(graphs.write(text, opset=6, b=noise(16)))


def test_a_model_in_onnx_runtimes_own_format_is_named():
    graphs.dense()
    options = ort.SessionOptions()
    options.optimized_model_filepath = "m.ort"
    ort.InferenceSession("m.onnx", options)
    assert "own format" in refused("model=m.ort")


@on_rtx
def test_inspect_still_describes_a_model_that_the_parser_refuses():
    with pytest.raises(trtflow.RunFailed, match="Det") as caught:
        run("pipeline=inspect", graphs.write("(float[2,3,3] x) => (float[2] y) { y = Det(x) }"))
    assert caught.value.result.description.facts["operators"] == "Det 1"
