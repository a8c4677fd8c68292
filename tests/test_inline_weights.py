"""Reading a graph while its large weights stay in the file."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import graphs
from conftest import run
from graphs import noise
from trtflow.backends.tensorrt import library
from trtflow.backends.tensorrt.parser import Parsed, describe
from trtflow.graph import inline_weights, io
from trtflow.graph.survey import survey
from trtflow.system.errors import TrtflowError

WEIGHTS = st.lists(
    st.tuples(
        st.sampled_from([np.float32, np.float16, np.int8, np.int64]),
        st.sampled_from([(), (3,), (2**14 - 1,), (2**14,), (300, 257)]),
        st.booleans(),
    ),
    min_size=1,
    max_size=4,
)


def written(weights):
    tensors = []
    for number, (dtype, shape, is_raw) in enumerate(weights):
        array = np.random.default_rng(number).uniform(-99, 99, shape).astype(dtype)
        tensor = numpy_helper.from_array(array, f"w{number}")
        if not is_raw and dtype == np.float32:
            tensor.ClearField("raw_data")
            tensor.float_data.extend(array.ravel().tolist())
        tensor.doc_string = "a field that follows the bytes"
        tensors.append(tensor)
    nodes = [helper.make_node("Identity", [t.name], [f"{t.name}y"]) for t in tensors]
    outputs = [helper.make_tensor_value_info(f"{t.name}y", t.data_type, t.dims) for t in tensors]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [], outputs, tensors)), "m.onnx")
    return Path("m.onnx"), tensors


@given(WEIGHTS, st.booleans())
def test_weights_are_those_that_onnx_reads(weights, external):
    path, tensors = written(weights)
    for model in (
        io.read(path),
        ir.load(io.save(io.load(path), Path("copy.onnx"), external=external)),
    ):
        assert list(model.graph.initializers) == [each.name for each in tensors]
        for value, tensor in zip(model.graph.initializers.values(), tensors, strict=True):
            right = numpy_helper.to_array(tensor)
            np.testing.assert_array_equal(value.const_value.numpy(), right, strict=True)


@given(st.floats(0, 0.999))
def test_a_file_that_is_cut_short_is_refused(share):
    path, _ = written([(np.float32, (300, 257), True)] * 2)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(TrtflowError, match="not a whole ONNX model"):
        io.read(path)


def test_reading_a_graph_copies_no_large_weight():
    graphs.write("(float[1,2048] x) => (float[1,2048] y) { y = MatMul(x, w) }", w=noise(2048, 2048))
    tracemalloc.start()
    io.skeleton(io.read(Path("m.onnx")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.skipif(library.find(None).name != "rtx", reason="its parser needs no GPU")
@pytest.mark.parametrize("name", ["m.onnx", "my model é.onnx", "a..onnx", "a\\..\\b.onnx", "link"])
def test_a_model_is_described_with_its_weights_in_place_whatever_its_name(name):
    text = "(float[n,300] x) => (float[n,257] y) { y = MatMul(x, w) }"
    Path("store").mkdir()
    graphs.write(text, "store/blob", w=noise(300, 257))
    if name == "link":
        Path(name).symlink_to("store/blob")
    else:
        Path("store/blob").rename(name)
    path = Path(name).absolute()
    light = inline_weights.as_external(path)
    assert len(light) < 1000
    if name == "m.onnx":
        assert Parsed(library.load("rtx"), path, light).ok
    inputs, outputs = describe("rtx", (), None, path, light, survey(path))
    assert (inputs[0].shape, outputs[0].shape) == ((-1, 300), (-1, 257))


@pytest.mark.parametrize(("dtype", "stays"), [(np.float32, True), (np.int8, False)])
def test_weights_that_cannot_stay_in_the_file_are_not_sent_to_the_parser(monkeypatch, dtype, stays):
    sent, as_external = [], inline_weights.as_external
    monkeypatch.setattr(inline_weights, "as_external", lambda p: sent.append(p) or as_external(p))
    text = "(float[n,300] x) => (float[n,257] y) { f = Cast<to=1>(w)\n y = MatMul(x, f) }"
    run("pipeline=inspect", graphs.write(text, w=noise(300, 257).astype(dtype)))
    assert bool(sent) == stays
