"""bf16, int8, fp8, pins and calibration tables."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import CalibrationMethod, quantize_dynamic, write_calibration_table
from onnxruntime.quantization.calibrate import TensorsData

import graphs
import trtflow
from conftest import RIGHT, refused, run, statuses
from graphs import noise
from trtflow.precision import tables
from trtflow.records.manifest import open_engine

LOOSE = ["+dims.batch=[1,2,4]", "validate.tolerance=0.2"]


@pytest.fixture
def dense():
    np.savez("d.npz", x=noise(32, 32))
    return [graphs.dense(), "data=d.npz", *LOOSE]


def where(result):
    return {each.node: each.precision for each in result.conversion.kept}


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
@pytest.mark.parametrize(("precision", "least"), [("bf16", 1e-3), ("int8", 4e-3), ("fp8", 1e-2)])
def test_each_precision(dense, backend, precision, least):
    result = run(*dense, f"precision={precision}", f"backend={backend}")
    assert result.status == ("verified" if backend == "onnxruntime" else RIGHT)
    assert result.engine.precision == precision and least < result.validation.error
    assert (
        result.conversion.arithmetic[precision] > 0.9 and result.conversion.weights[precision] > 0.9
    )
    if backend == "onnxruntime":
        onnx.checker.check_model(result.engine.path, full_check=True)


def test_fp8_leaves_out_the_convolutions_that_tensorrt_is_slow_at(caplog):
    model = graphs.write(
        """(float[batch,3,12,12] x) => (float[batch,16,?,?] y) {
            stem = Conv(x, a, bias)
            same = Identity(bias)
            full = Conv(stem, b, same)
            y = Conv<group=16>(full, c) }""",
        a=noise(16, 3, 3, 3, scale=0.2),
        b=noise(16, 16, 3, 3, scale=0.1),
        c=noise(16, 1, 3, 3, scale=0.3),
        bias=noise(16),
    )
    np.savez("d.npz", x=noise(8, 3, 12, 12))
    result = run(model, *LOOSE, "data=d.npz", "precision=fp8")
    assert result.status == RIGHT and result.conversion.quantized == ("to_full",)
    assert where(result) == {"to_stem": "fp16", "to_y": "fp16"} and not caplog.records


@pytest.fixture
def rectified():
    np.savez("d.npz", x=noise(32, 32))
    model = graphs.write(
        """(float[batch,32] x) => (float[batch,24] y) {
            h = MatMul(x, a)
            r = Relu(h)
            y = MatMul(r, b) }""",
        a=noise(32, 48, scale=0.2),
        b=noise(48, 24),
    )
    return [model, "data=d.npz", *LOOSE, "backend=onnxruntime"]


def test_fp8_keeps_a_relu_on_the_cpu(rectified):
    assert run(*rectified, "precision=fp8").status == "verified"


def test_the_cpu_computes_int8_in_int8(rectified):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession(run(*rectified, "precision=int8").engine.path, options)
    assert "MatMul" not in {node.op_type for node in onnx.load("fused.onnx").graph.node}


def test_an_fp16_pin_holds_with_fp32_around_it(rectified):
    result = run(*rectified, "precision=int8", "convert.fp16=to_y")
    assert where(result) == {"to_y": "fp16"} and result.conversion.arithmetic["fp16"] > 0.3


def test_a_dynamically_quantized_model_is_int8(rectified):
    quantize_dynamic("m.onnx", "dynamic.onnx")
    assert run(*rectified, "model=dynamic.onnx").engine.precision == "int8"


def test_fp32_sums_keep_the_weights_in_fp16():
    model = graphs.write(
        "(float[64,4096] x) => (float[64,256] y) { y = MatMul(x, w) }",
        w=noise(4096, 256, scale=1 / 64),
    )
    plain, wide = (run(model, "precision=fp16", f"convert.fp32_sums={on}") for on in (False, True))
    assert wide.status == RIGHT and wide.conversion == plain.conversion
    assert wide.engine.sha256 != plain.engine.sha256 and wide.validation.error < 5e-4
    assert wide.engine.bytes < 1.05 * plain.engine.bytes


def test_quantizing_needs_real_data_and_a_budget():
    assert "real samples" in refused("precision=int8", "validate.tolerance=0.1")
    assert "no default budget" in refused("precision=fp8")
    np.savez("one.npz", x=noise(1, 32))
    assert "two samples" in refused(graphs.dense(), *LOOSE, "precision=int8", "data=one.npz")


def test_validated_on_samples_that_it_was_not_calibrated_on(dense):
    x = noise(32, 32)
    x[5] *= 30
    np.savez("d.npz", x=x)
    assert "row 5 of d.npz" in refused(*dense, "precision=int8")
    x[4] = x[5]  # the same, among those that calibrate
    np.savez("d.npz", x=x)
    result = run(*dense, "precision=int8", "validate.tolerance=5")
    assert tables.read(result.folder / tables.FILE)["x"] == pytest.approx(abs(x[4]).max())
    real = [case for case in result.validation.cases if not case.generated]
    assert sum(case.calls * case.shapes["x"][0] for case in real) == 16


def test_tables_of_every_format_give_the_same_engine(dense):
    first = run(*dense, "precision=int8")
    assert statuses(run(*dense, "precision=int8"))["convert"] == "cached"
    peaks = tables.read(first.folder / tables.FILE)
    ends = {
        name: (np.array(-peak, np.float32), np.array(peak, np.float32))
        for name, peak in peaks.items()
    }
    write_calibration_table(TensorsData(CalibrationMethod.MinMax, ends))
    native = (first.folder / tables.FILE).read_text()
    Path("windows.cache").write_bytes(native.replace("\n", "\r\n").encode("utf-8-sig"))
    for name in (
        "calibration.flatbuffers",
        "calibration.json",
        "calibration.cache",
        "windows.cache",
    ):
        assert tables.read(Path(name)) == pytest.approx(peaks)
    from_table = run(
        graphs.dense(),
        *LOOSE,
        "precision=int8",
        "convert.table=windows.cache",
        "validate.tolerance=1",
    )
    assert from_table.conversion.quantized == first.conversion.quantized == ("to_h", "to_y")
    assert "cannot read" in refused(*dense, "precision=int8", "convert.table=d.npz")


def test_pins(dense):
    assert where(run(*dense, "precision=fp16", "convert.fp32=to_h")) == {"to_h": "fp32"}
    assert where(run(*dense, "precision=bf16", "convert.fp32=[MatMul]")) == {
        "to_h": "fp32",
        "to_y": "fp32",
    }
    result = run(*dense, "precision=int8", "convert.fp32=[*_t]", "convert.fp16=[to_y]")
    assert where(result) == {"to_t": "fp32", "to_y": "fp16"} and result.conversion.quantized == (
        "to_h",
    )
    assert 'Did you mean "MatMul"' in refused(*dense, "precision=fp16", "convert.fp32=Matmull")


def test_never_claims_a_precision_that_the_engine_lacks():
    np.savez("d.npz", image=noise(8, 3, 32, 32))
    words = ["precision=int8", "data=d.npz", "validate.tolerance=0.2"]
    result = run(*words)
    if open_engine(result.folder).manifest.library.name == "rtx":
        assert where(result) == {"conv1": "fp16", "conv2": "fp16"}
    plain = run(*words, "convert.fp16=[Conv,MatMul]")
    assert plain.engine.precision == "fp16" and "no node is in int8" in plain.warnings[-1]


def test_a_graph_with_nothing_to_quantize_is_told_what_can_be():
    np.savez("d.npz", x=noise(16, 8))
    model = graphs.write("(float[batch,8] x) => (float[batch,8] y) { y = Tanh(x) }")
    words = ["backend=onnxruntime", "+dims.batch=2", "data=d.npz", "precision=int8"]
    assert "not recurrent layers" in run(model, *words, "validate.tolerance=0.1").warnings[-1]


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_model_that_arrives_converted_is_taken_as_it_is(dense, precision):
    made = run(*dense, f"precision={precision}", "backend=onnxruntime").engine.path
    result = run(f"model={made}", *LOOSE, "precision=fp16")
    assert (statuses(result)["convert"], result.engine.precision) == ("skipped", precision)
    assert result.status == RIGHT


def test_a_table_that_is_cut_short_is_refused():
    Path("t.cache").write_text("TRT-100000-EntropyCalibration2\nw: 0\nx: 3ce81")
    with pytest.raises(trtflow.TrtflowError, match='"x" is cut short'):
        tables.read(Path("t.cache"))
