"""What exporters write: odd graphs, formulas for sizes, positions, and integers with a meaning."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import graphs
import trtflow
from conftest import RIGHT, refused, run
from graphs import noise
from trtflow.artifacts import Model, Network, Tensor
from trtflow.config.settings import ProfileSettings, Shapes
from trtflow.graph import io
from trtflow.graph.facts import Domain
from trtflow.graph.profiles import resolve
from trtflow.graph.session import Session
from trtflow.graph.shapes import infer_types
from trtflow.graph.survey import survey
from trtflow.precision import policy, ranges
from trtflow.samples import synthetic
from trtflow.samples.borrowing import borrow
from trtflow.system import hashing

CPU = "backend=onnxruntime"


def edit(change):
    model = onnx.load("m.onnx")
    change(model.graph)
    onnx.save(model, "m.onnx")


def test_one_graph_with_every_fault_is_built_checked_and_found_again():
    model = graphs.write(
        """(float[?,?,8] x, float[2,4] state) => (float[?,?,8] y, float[2,4] state) {
            h = MatMul(x, w)
            n = LayerNormalization(h, scale, "")
            y = Add(n, shift) }""",
        w=noise(8, 8),
        scale=noise(8),
    )

    def spoil(graph):
        for dim in graph.input[0].type.tensor_type.shape.dim[:2]:
            dim.dim_param = "?"
        graph.node[0].name = graph.node[2].name = "fc"
        graph.output.append(graph.output[0])
        values, places = map(onnx.numpy_helper.from_array, (np.float32([3, 5]), np.array([1, 6])))
        values.name = "shift"
        graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [8]))

    edit(spoil)
    built = run(model, "shapes.opt=x:2x3x8")
    assert built.status == RIGHT and built.validation.passed
    assert [t.name for t in (*built.network.inputs, *built.network.outputs)] == [
        *("x", "state"),
        *("y", "state"),
    ]
    on_cpu = run(model, "shapes.opt=x:2x3x8", CPU)
    assert on_cpu.model.sha256 == hashing.sha256(Path("m.onnx"))
    assert (
        run("pipeline=verify", f"engine={on_cpu.folder}", "~stages.benchmark").status == "verified"
    )
    inputs = {"x": np.zeros((2, 3, 8), np.float32), "state": noise(2, 4)}
    with trtflow.load((built if RIGHT == "verified" else on_cpu).folder) as engine:
        outputs = engine(inputs)
    assert outputs["y"][0, 0].tolist() == [0, 3, 0, 0, 0, 0, 5, 0]
    assert np.array_equal(outputs["state"], inputs["state"])


def same_files(model: Model, network: Network) -> None:
    assert model.path == network.path == Path("m.onnx").absolute()


def test_a_graph_that_needs_nothing_is_used_as_it_is():
    model = graphs.write('(float[2,4] x) => (float[2,4] y) { y = Clip(x, zero, "") }', zero=0.0)
    check = [f"+stages.check._target_={__name__}.same_files", "check.after=parse"]
    assert run(model, "pipeline=build", CPU, *check).engine


@pytest.mark.parametrize("weight", ["stored", "rounded"])
def test_a_quantized_convolution_with_an_int32_bias_is_a_plain_engine(weight):
    model = graphs.write(
        f"""(float[1,3,8,8] x) => (float[1,4,6,6] y) {{
            q = QuantizeLinear(x, step, zero)
            d = DequantizeLinear(q, step, zero)
            rounded = QuantizeLinear<axis=0>(floats, steps, zeros)
            w = DequantizeLinear<axis=0>({weight}, steps, zeros)
            b = DequantizeLinear<axis=0>(bias, bias_steps)
            y = Conv(d, w, b) }}""",
        step=0.03,
        zero=np.int8(0),
        zeros=np.zeros(4, np.int8),
        steps=np.float32([1, 2, 3, 4]) / 500,
        bias_steps=np.float32([1, 2, 3, 4]) * 6e-5,
        floats=noise(4, 3, 3, 3, scale=0.1),
        stored=noise(4, 3, 3, 3, scale=30).astype(np.int8),
        bias=np.int32([9000, -7000, 5000, 3000]),
    )
    result = run(model)
    assert (result.status, result.engine.path.name) == (RIGHT, "model.engine")
    assert result.validation.error < 1e-3


def test_an_output_that_is_no_tensor_is_named():
    model = graphs.write(
        """(float[1,3] x) => (seq(map(int64,float)) probs) {
            probs = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2]>(x) }"""
    )
    message = refused(model)
    assert '"probs" is no tensor' in message and "zipmap" in message


def test_types_survive_operators_that_onnx_does_not_know():
    graphs.write(
        """(float[2,4,4] x) => (float[2,4,4] y) {
            a = com.microsoft.Inverse(x)
            b = Relu(a)
            c = lab.Mystery(b)
            d = Relu(c)
            e = MatMul(d, w)
            y = lab.Mystery(e) }""",
        w=noise(4, 4),
    )
    infer_types(model := io.read(Path("m.onnx")))
    assert [str(node.outputs[0].dtype) for node in model.graph] == ["FLOAT"] * 6


def test_a_model_in_float64_is_not_said_to_be_unrunnable():
    model = graphs.write(
        "(double[1,4] x) => (double[1,4] y) { y = MatMul(x, w) }", w=noise(4, 4).astype(float)
    )
    (warning,) = run(model, "precision=fp16", CPU).warnings
    assert "float32" in warning and "ONNX Runtime" not in warning


def with_dims(*dims):
    return [Tensor(i, f"x{i}", "float32", (-1,), (dim,)) for i, dim in enumerate(dims)]


@pytest.mark.parametrize(
    ("formula", "sizes"),
    [
        ("a + 1", (3, 9, 33)),
        ("a+b", (5, 11, 35)),
        ("2*a - b", (1, 13, 61)),
        ("((a - 1)//2) + 1", (1, 4, 16)),
        ("floor(a/3) + Max(a, 4)", (4, 10, 42)),
        ("FloorDiv(a, 3) + 1", (1, 3, 11)),
        ("7", (7, 7, 7)),
    ],
)
def test_a_formula_is_computed(formula, sizes):
    asked = ProfileSettings(dims={"a": [2, 8, 32], "b": 3})
    found = resolve(asked, with_dims("a", "b", formula))[0]["x2"]
    assert (*found.min, *found.opt, *found.max) == sizes


def test_a_formula_gives_way_to_a_given_shape_and_can_fail():
    inputs = with_dims("a", "a + 1")
    asked = ProfileSettings(dims={"a": 4}, shapes=Shapes(opt="x1:9"))
    assert resolve(asked, inputs)[0]["x1"].opt == (9,)
    assert resolve(ProfileSettings(dims={"k": 4}), with_dims("2*k"))[0]["x0"].opt == (8,)
    with pytest.raises(trtflow.TrtflowError, match="whole sizes"):
        resolve(ProfileSettings(dims={"a": 3}), with_dims("a", "a/2"))


def test_shapes_between_the_corners_obey_a_formula():
    model = graphs.write(
        "(float[1,n] x, float[1,m] both) => (float[1,?] y) { c = Concat<axis=1>(x, x)\n y = Mul(c, both) }"
    )

    def rename(graph):
        graph.input[1].type.tensor_type.shape.dim[1].dim_param = "2*n"

    edit(rename)
    cases = run(model, "+dims.n=[1,8,32]", CPU, "~stages.batching").validation.cases
    assert len({case.shapes["x"] for case in cases}) > 3
    assert all(case.shapes["both"][1] == 2 * case.shapes["x"][1] for case in cases)


def kept(text, inputs, **weights):
    graphs.write(text, **weights)
    seen = ranges.measure(Path("m.onnx"), [(inputs, False)], Path())
    infer_types(model := io.load(Path("m.onnx")))
    return {node.name[3:] for node in policy.keep_in_fp32(model, seen, narrow=True)}


def test_coordinates_stay_in_fp32_and_the_layer_that_shifts_them_does_not():
    text = """(float[1,2,4,4] x) => (float[1,2,4,4] y) {
        flow = Conv(x, w)
        last = Transpose<perm=[0,2,3,1]>(flow)
        base = MatMul(places, affine)
        grid = Add(last, base)
        warped = GridSample(x, grid)
        y = Conv(warped, w) }"""
    weights = {"w": noise(2, 2, 1, 1), "places": noise(1, 4, 4, 3), "affine": noise(3, 2)}
    assert kept(text, {"x": noise(1, 2, 4, 4)}, **weights) == {"last", "base", "grid", "warped"}


def test_an_index_that_is_computed_in_floats_stays_in_fp32():
    text = """(float[4] x) => (float[4] y) {
        s = Sigmoid(x)
        place = Mul(s, size)
        whole = Cast<to=7>(place)
        found = Gather(table, whole)
        y = Relu(found) }"""
    assert kept(text, {"x": noise(4)}, size=2999.0, table=noise(3000)) == {"s", "place"}


@pytest.mark.parametrize(("scale", "wanted"), [(0.1, set()), (100, {"h", "phase", "wave"})])
def test_a_large_phase_stays_in_fp32_from_its_last_product(scale, wanted):
    text = """(float[2,8] x) => (float[2,8] y) {
        first = MatMul(x, w)
        h = MatMul(first, w)
        phase = Mul(h, scale)
        wave = Cos(phase)
        y = MatMul(wave, w) }"""
    found = kept(text, {"x": noise(2, 8)}, w=noise(8, 8, scale=0.3), scale=float(scale))
    assert found == wanted


@pytest.mark.parametrize(("mean", "wanted"), [(4.0, set()), (2020.0, {"centred", "scaled"})])
def test_an_input_far_from_zero_is_standardized_in_fp32(mean, wanted):
    text = """(float[2,8] x) => (float[2,8] y) {
        centred = Sub(x, mean)
        scaled = Div(centred, spread)
        y = MatMul(scaled, w) }"""
    assert kept(text, {"x": noise(2, 8) + mean}, mean=mean, spread=2.0, w=noise(8, 8)) == wanted


def test_each_branch_on_an_integer_is_measured_and_converted():
    model = graphs.write(
        """(float[2,16] x, int64 sr) => (float[2,16] y) {
            wide = Equal(sr, rate)
            y = If(wide) <then_branch = g1 () => (float[2,16] p) { p = MatMul(x, a) },
                          else_branch = g2 () => (float[2,16] q) { q = MatMul(x, b) }> }""",
        rate=16000,
        a=noise(16, 16),
        b=noise(16, 16, seed=1),
    )
    result = run(model, "precision=fp16", CPU)
    assert result.status == "verified" and not result.conversion.kept


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y = Equal(x, keys)", {0, 1, 70, 500}),
        ("y = Greater(x, ten)", {0, 1, 10, 11}),
        ("f = Cast<to=1>(x)\n y = Less(f, half)", {0, 1, 6, 7}),
        ("y = ai.onnx.ml.OneHotEncoder<cats_int64s=[0, 1, 2024]>(x)", {0, 1, 2024}),
        ("i = Sub(x, ten)\n y = Gather(table, i)", set(range(10, 15))),
        ("i = Min(x, four)\n y = Gather(table, i)", set(range(5))),
        ("i = Mod(x, four)\n y = Gather(table, i)", set(range(4))),
        ("i = Div(x, four)\n y = Gather(table, i)", set(range(20))),
        ("i = Add(x, fields)\n y = Gather(table, i)", set(range(3))),
        ("e = Equal(x, ten)\n y = Gather(table, x)", set(range(5))),
    ],
)
def test_generated_integers_cover_what_the_graph_tells_apart(body, wanted):
    constants = {"keys": [70, 500], "ten": 10, "four": 4, "half": 6.5, "fields": [0, 2]}
    graphs.write(f"(int64[200,2] x) => (y) {{ {body} }}", table=noise(5), **constants)
    edit(lambda graph: graph.output[0].type.tensor_type.SetInParent())
    facts = survey(Path("m.onnx"))
    drawn = synthetic.generate(facts.inputs, facts.domains, {"x": (200, 2)}, [0])["x"]
    assert set(drawn.ravel().tolist()) == wanted


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_the_reference_runs_recurrent_layers_that_have_the_batch_first(operator, gates):
    graphs.write(
        f"""(float[2,5,3] x) => (float[2,5,1,4] y, float[2,1,4] last) {{
            y, last = {operator}<hidden_size=4, layout=1>(x, w, r) }}""",
        w=noise(1, 4 * gates, 3),
        r=noise(1, 4 * gates, 4),
    )
    model, inputs = onnx.load("m.onnx"), {"x": noise(2, 5, 3)}
    right = ReferenceEvaluator(model).run(None, inputs)
    onnx.save(model, "m.onnx", save_as_external_data=True, size_threshold=0)
    for got, expected in zip(Session(Path("m.onnx"))(inputs).values(), right, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_node_in_a_branch_may_have_the_name_of_one_outside():
    graphs.write(
        """(float[2,4] x, bool flag) => (float[2,4] y) {
            y = If(flag) <then_branch = a () => (float[2,4] t) { t = Tanh(x) },
                          else_branch = b () => (float[2,4] e) { e = Neg(x) }> }"""
    )
    model = onnx.load("m.onnx")
    (outer,) = model.graph.node
    outer.name = outer.attribute[0].g.node[0].name = "same"
    onnx.save(model, "m.onnx")
    assert run("model=m.onnx", CPU).status == "verified"


def test_a_masks_length_that_is_a_formula_is_not_padded_but_its_rows_are():
    model = graphs.write(
        """(float[batch,1] new, float[batch,past] old, int64[batch,total] mask) => (float[batch,?] y) {
            keys = Concat<axis=1>(old, new)
            kept = Cast<to=1>(mask)
            y = Mul(keys, kept) }"""
    )
    edit(
        lambda graph: setattr(graph.input[2].type.tensor_type.shape.dim[1], "dim_param", "past + 1")
    )
    batching = run(model, CPU, "+dims.batch=[1,2,4]", "+dims.past=[1,8,32]").batching
    assert (batching.rows, batching.length, batching.obstacle) == (True, None, None)


def test_a_length_past_a_table_of_positions_is_refused_with_the_tables():
    model = graphs.write(
        """(float[2,length] x) => (float[2,?] y) {
            size = Shape<start=1>(x)
            places = Slice(table, zero, size)
            y = Add(x, places) }""",
        opset=18,
        table=noise(50),
        zero=[0],
    )
    assert "'+dims.length=[2,8,50]'" in refused(model, "+dims.length=[2,8,300]")


def test_noise_is_not_blamed_on_the_library():
    model = graphs.write(
        "(float[4,8] x) => (float[4,8] y) { n = RandomNormalLike(x)\n y = Add(x, n) }"
    )
    with pytest.raises(trtflow.RunFailed) as caught:
        run(model, CPU, "precision=fp16")
    assert "random numbers" in str(caught.value) and "library" not in str(caught.value)
    assert "random numbers" in refused("pipeline=explain", f"run={caught.value.result.folder}")


def test_a_run_that_passed_is_explained_though_its_model_draws_numbers():
    model = graphs.write(
        """(float[4,8] x) => (float[4,8] y) {
            n = RandomNormalLike<scale=0.01>(x)\n y = Add(x, n) }"""
    )
    result = run(model, CPU, "precision=fp16", "validate.tolerance=0.5")
    assert run("pipeline=explain", f"run={result.folder}").explanation.cause is None


def test_a_builder_that_fails_on_a_batch_first_layer_names_the_layout():
    model = graphs.write(
        """(float[2,5,3] x, float[2,1,4] h) => (float[2,5,1,4] y) {
            y = GRU<hidden_size=4, layout=1>(x, w, r, "", "", h) }""",
        w=noise(1, 12, 3),
        r=noise(1, 12, 4),
    )
    assert "layout=1" in refused(model)


def test_texts_of_other_lengths_are_made_from_the_samples_words():
    ids = np.array([[1, 5, 6, 7, 2, 0], [1, 8, 9, 2, 0, 0]])
    real = {"ids": ids, "mask": (ids > 0).astype(np.int64)}
    inputs = [Tensor(at, name, "int64", (-1, -1), ("batch", "n")) for at, name in enumerate(real)]
    domains = {"ids": Domain("integer", 0, 50), "mask": Domain("mask")}
    for length in (1, 2, 5, 40):
        drawn = synthetic.generate(inputs, domains, dict.fromkeys(real, (16, length)), [0])
        made = borrow(inputs, domains, dict.fromkeys(real, 0), real, drawn)
        for row, shown in zip(made["ids"], made["mask"] == 1, strict=True):
            text = row[shown].tolist()
            assert len(text) >= min(length, 4) and text[0] == 1 and {*text[1:-1]} <= {5, 6, 7, 8, 9}
            assert text[-1] == 2 or length == 1
