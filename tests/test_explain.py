import os
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from test_scores import swapped

import graphs
import trtflow
from conftest import QUICK, refused, run
from graphs import noise
from trtflow import backends
from trtflow.artifacts import Context, Conversion, Description, KeptNode, Layer, Model, OutputError
from trtflow.explaining import remedies
from trtflow.explaining.limits import Peak, least_ms
from trtflow.explaining.modules import modules_of, time_by_module
from trtflow.graph import io
from trtflow.graph.rounding import with_rounding
from trtflow.graph.session import Session
from trtflow.measure import tracing

CPU = ["backend=onnxruntime", "+dims.batch=[1,4,8]"]


def failed(*words):
    with pytest.raises(trtflow.RunFailed) as caught:
        run(*words)
    assert caught.value.result.error.stage == "validate"
    return caught.value.result


def explained(result, *words):
    return run("pipeline=explain", f"run={result.folder}", *words)


def around(middle, **weights):
    text = f"(float[batch,16] x) => (float[batch,16] y) {{ h = MatMul(x, w)\n {middle}\n y = MatMul(m, w) }}"
    return graphs.write(text, w=noise(16, 16, scale=0.25), **weights)


def test_a_failure_names_the_node_that_overflows_and_keeps_the_evidence():
    np.savez("d.npz", x=noise(8, 16) * np.float32([[1]] * 5 + [[3000]] + [[1]] * 2))
    words = [around("big = Mul(h, k)\n m = Div(big, k)", k=100.0), *CPU, "data=d.npz"]
    words += ["precision=fp16", "convert.fp16=[to_big,to_m]"]
    result = failed(*words)
    assert '"to_big" (Mul) overflows' in result.error.message
    assert np.abs(np.load(result.folder / "evidence/sample.npz")["x"][0]).max() > 1000
    assert onnx.load(result.folder / "evidence/graph.onnx").graph.node[0].op_type == "Cast"
    found = explained(result).explanation
    assert (found.cause, found.suspects[0].node) == ("overflow", "to_big")
    assert run(*words, *found.override).status == "verified"
    Path("key").write_text("k" * 32)
    sealed = failed(*words, "encryption.key_file=key")
    assert "overflows" in sealed.error.message and not (sealed.folder / "evidence").exists()
    assert "without encryption" in refused("pipeline=explain", f"run={sealed.folder}")


@pytest.mark.slow
def test_a_trial_of_a_search_is_explained():
    words = [around("up = Add(h, k)\n m = Sub(up, k)", k=300.0), *CPU, "precision=fp16", *QUICK]
    with pytest.raises(trtflow.RunFailed) as caught:
        run("pipeline=tune", *words, "tune.seconds=0.001")
    found = run("pipeline=explain", f"run={caught.value.result.folder}/0").explanation
    assert found.override == ('convert.fp32=["to_up","to_m"]',)


def test_a_value_that_becomes_zero_is_no_overflow_of_its_logarithm():
    words = [around("s = Mul(h, k)\n p = Softmax(s)\n m = Log(p)", k=8.0), *CPU, "precision=fp16"]
    said = failed(*words, "convert.fp16=[to_p,to_m]").error.message
    assert '"to_p" (Softmax)' in said and "underflow" in said and "overflow" not in said


def test_rounding_is_traced_and_the_override_passes_when_pasted():
    words = [around("up = Add(h, k)\n m = Sub(up, k)", k=300.0), *CPU, "precision=fp16"]
    result = explained(failed(*words))
    assert result.explanation.cause == "rounding"
    assert run(*words, *shlex.split(result.description.facts["override"])).status == "verified"
    assert run(*shlex.split(result.description.facts["to build that"])).status == "verified"
    assert result.explanation.override == ('convert.fp32=["to_up","to_m"]',)


def test_quantization_is_told_from_rounding():
    np.savez("d.npz", x=noise(16, 16))
    words = [around("m = Exp(h)"), *CPU, "data=d.npz", "precision=int8", "validate.tolerance=0.012"]
    found = explained(failed(*words)).explanation
    assert found.cause == "quantization" and "to_h" in [each.node for each in found.suspects]
    assert run(*words, *found.override).status == "verified"


def test_only_nodes_that_lead_to_a_failed_output_are_blamed():
    model = graphs.write(
        """(float[batch,16] x) => (float[batch,16] aux, float[batch,16] y) {
            aux_up = Add(x, much)\n aux_r = Relu(aux_up)\n aux = Sub(aux_r, much)
            up = Add(x, some)\n r = Relu(up)\n y = Sub(r, some) }""",
        much=1100.0,
        some=40.0,
    )
    np.savez("d.npz", x=noise(16, 16))
    result = failed(
        model, *CPU, "data=d.npz", "precision=fp16", "validate.tolerance=[aux:0.9,y:0.002]"
    )
    assert '"to_y"' in result.error.message and "to_aux" not in result.error.message
    assert "aux" not in str(explained(result).explanation.override)


def test_each_calibration_is_tried_before_a_pin(monkeypatch, capfd):
    tried, apply = [], remedies.applied
    monkeypatch.setattr(remedies, "applied", lambda *a: tried.append(a[1]) or apply(*a))
    np.savez("d.npz", x=noise(16, 16))
    words = [around("m = Exp(h)"), *CPU, "data=d.npz", "precision=int8", "validate.tolerance=0.012"]
    explained(failed(*words))
    assert "onnxruntime" not in capfd.readouterr().err  # its shared weight takes a second session
    assert [each.get("stages.convert.calibration") for each in tried[:2]] == [
        "percentile",
        "entropy",
    ]


def test_a_stage_that_changed_the_graph_is_found_at_its_node():
    around("m = Sigmoid(h)")
    wrong = swapped(onnx.printer.to_text(onnx.load("m.onnx").graph).split(" ", 1)[1])
    said = failed(around("m = Tanh(h)"), *CPU, *wrong).error.message
    assert '"to_m" (Tanh) takes it from 0 to' in said and "by rewriting" in said


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_output_of_another_shape_is_not_laid_to_rounding(precision):
    text = "(float[batch,16] x) => (float[rows,16] y) { t = Tanh(x)\n y = %s }"
    wrong = [swapped(text % "Concat<axis=0>(t, t)")[0], "swap.before=convert"]
    words = [graphs.write(text % "Neg(t)"), *CPU, f"precision={precision}", *wrong]
    assert explained(failed(*words), "explain.allow_code=true").explanation.cause == "rewriting"


FAULTY = """
from trtflow import TrtflowError
import onnx
from trtflow.backends.onnxruntime import OnnxRuntime
class Faulty(OnnxRuntime):
    name = "faulty"
    @property
    def library(self):
        return type(super().library)("faulty", "1")
    def build(self, path, profiles, options, folder, context):
        model = onnx.load(path)
        operators = {node.op_type for node in model.graph.node}
        if len(model.graph.node) == 159:  # the second part that is tried
            raise TrtflowError("no kernel for this part")
        for node in model.graph.node:
            if node.op_type == "Trilu" and %r <= operators:
                node.attribute.append(onnx.helper.make_attribute("upper", 0))
        onnx.save(model, path := context.cache.new_folder() / "m.onnx")
        return super().build(path, profiles, options, folder, context)
"""


def planted(blocks, fault="cut = Trilu(wave)"):
    """A model with three nodes a block, and the fault two thirds of the way in."""
    block = "t{0} = Tanh(x{0})\n s{0} = Mul(t{0}, k)\n x{1} = Add(x{0}, s{0})"
    steps, at = [block.format(n, n + 1) for n in range(blocks)], 2 * blocks // 3
    steps[at] = f"wave = Sin(x{at})\n {fault}\n x{at + 1} = Sub(x{at}, cut)"
    head = f"(float[batch,4,4] x0) => (float[batch,4,4] x{blocks})"
    return graphs.write(
        head + "{" + "\n".join(steps) + "}",
        k=0.01,
        gates=noise(1, 16, 4),
        square=np.array([-1, 4, 4]),
    )


@pytest.mark.parametrize(("blocks", "beside", "size"), [(70, set(), 1), (4, {"Sin"}, 3)])
@pytest.mark.slow
def test_a_librarys_fault_is_bisected_down_to_a_bug_report(blocks, beside, size):
    Path("faults.py").write_text(FAULTY % beside)
    Path("faults-1.dist-info").mkdir()
    Path("faults-1.dist-info/METADATA").write_text("Name: faults\nVersion: 1\n")
    Path("faults-1.dist-info/entry_points.txt").write_text(
        "[trtflow.backends]\nfaulty = faults:Faulty"
    )
    backends.named.cache_clear()
    result = failed(planted(blocks), "+dims.batch=2", "backend=faulty")
    assert "the library's kernels" in result.error.message
    result = explained(result)
    (node,) = result.explanation.suspects
    assert (node.node, node.cause) == ("to_cut", "library")
    assert int(result.description.facts["node"].split()[-2]) <= 10
    os.chdir(result.folder / "bug-report")
    assert len(onnx.load("graph.onnx").graph.node) == size
    assert "does not match" in refused("config=config.yaml")


def test_a_run_that_passed_gets_its_page_with_names_as_text():
    model = onnx.load(around("m = Tanh(h)").partition("=")[2])
    model.graph.node[1].name = "<script>x</script>"
    onnx.save(model, "m.onnx")
    result = explained(run("model=m.onnx", *CPU, "precision=fp16"))
    assert result.explanation.cause is None
    assert [1e-5 < node.error < 0.01 for node in result.explanation.nodes] == [True] * 3
    page = (result.folder / "report.html").read_text()
    assert page.count("<rect") == 3 and "<script>" not in page and "&lt;script&gt;x" in page


def test_time_goes_to_the_models_own_modules():
    model = onnx.load(around("m = Tanh(h)").partition("=")[2])
    first, _, last = model.graph.node
    first.name = "/blocks.0/fc/MatMul"
    scopes = "['', 'model', 'model.blocks.1', 'model.blocks.1.fc', 'linear']"
    last.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    onnx.save(model, "m.onnx")
    layers = [Layer("a", (first.name, "to_m"), 4), Layer("b", ("to_y",), 3), Layer("c", (), 1)]
    conversion = Conversion({}, {}, (KeptNode("to_y", "pinned"),), "real")
    times = time_by_module(layers, [2, 1, 0], modules_of(Path("m.onnx")), "fp16", conversion)
    assert [(each.module, each.ms, each.precisions, each.of_limit) for each in times] == [
        ("blocks.*.fc", 7, ("fp16", "fp32"), "43%"),
        ("(the library's own copies)", 1, (), ""),
    ]


def test_a_weight_under_a_second_name_is_no_step_along_the_graph():
    result = failed(
        around("same = Identity(w)\n m = MatMul(h, same)"),
        *CPU,
        "precision=bf16",
        "validate.tolerance=0.0001",
    )
    assert [each.node for each in explained(result).explanation.nodes] == ["to_h", "to_m", "to_y"]


def test_a_scope_that_repeats_its_parents_name_is_named_once():
    around("m = Tanh(h)")
    model = onnx.load("m.onnx")
    names = "/layer3/layer3.0/conv2/MatMul", "/b/b.5/b.5.2/se/Tanh", "/fc/fc/MatMul"
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    onnx.save(model, "m.onnx")
    modules = [place.module for place in modules_of(Path("m.onnx")).values()]
    assert modules == ["layer3.*.conv2", "b.*.*.se", "fc.fc"]


@pytest.mark.parametrize(
    ("peak", "right"),
    [
        (Peak(1, np.inf), [2 * 5 * 16 * 16, 0, 2 * 5 * 16 * 16]),  # fp32 runs at half the rate
        (Peak(np.inf, 1), [4 * (2 * 5 * 16 + 16 * 16), 0, 4 * (2 * 5 * 16 + 16 * 16)]),
    ],
)
def test_a_layers_limit_is_that_of_its_products_or_of_its_bytes(peak, right):
    around("m = Tanh(h)")
    layers = [Layer("a", ("to_h", "to_m"), 4), Layer("b", ("to_y",), 1), Layer("c", ("to_y",), 3)]
    assert least_ms(layers, Path("m.onnx"), None, {"x": noise(5, 16)}, peak, Path()) == right


def test_the_limit_of_an_fp8_graph(tmp_path):
    np.savez("d.npz", x=noise(16, 16))
    words = [around("m = Tanh(h)"), "+dims.batch=4", "data=d.npz", "precision=fp8"]
    result = run(
        *words, "validate.tolerance=0.5", "validate.keep_evidence=true", "~stages.benchmark"
    )
    graph, layers = result.folder / "evidence/graph.onnx", [Layer("a", ("to_h",), 1)]
    assert least_ms(layers, graph, None, {"x": noise(4, 16)}, Peak(1, 1), tmp_path)[0] > 0


@pytest.mark.gpu
def test_a_large_product_has_the_gpus_limit():
    text = "(float[4096,2048] x) => (float[4096,2048] y) { y = MatMul(x, w) }"
    model = graphs.write(text, w=noise(2048, 2048, scale=0.02))
    times = explained(run(model, "precision=fp16", "~stages.benchmark")).explanation.modules
    (product,) = (each for each in times if each.module == "MatMul")
    assert product.precisions == ("fp16",) and 0 < product.least_ms < product.ms


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fault",
    [
        "cut = Trilu(wave)",
        "all, last = LSTM<hidden_size=4, layout=1>(wave, gates, gates)\n cut = Reshape(all, square)",
    ],
)
def test_tensorrts_own_faults_are_found_in_a_long_model(fault):
    result = failed(planted(70, fault), "+dims.batch=2")
    (node,) = explained(result).explanation.suspects
    assert node.cause == "library" and node.operator in fault.split("\n")[0]


def products(count):
    """Each turns its input, and keeps its length."""
    steps = [f"x{n + 1} = MatMul(x{n}, w)" for n in range(count)]
    text = f"(float[4,64] x0) => (float[4,64] x{count}) {{ {' '.join(steps)} }}"
    graphs.write(text, w=np.linalg.qr(noise(64, 64))[0])


def test_tf32_drops_all_but_ten_bits_of_each_operand():
    graphs.write(
        "(float[1,999] x) => (float[1,999] y) { y = MatMul(x, w) }", w=np.eye(999, dtype="f")
    )
    x = noise(1, 999) * np.float32(10) ** np.linspace(-20, 20, 999, dtype="f")
    graph = io.save(with_rounding(Path("m.onnx"), tf32=True), Path("cut.onnx"))
    right = (x.view(np.int32) & ~0x1FFF).view(np.float32)
    np.testing.assert_array_equal(Session(graph, optimize=False)({"x": x})["y"], right)


def blame(model: Model, context: Context) -> Description:
    """For engines with a small and with a gross error."""
    causes = {}
    for error in (0.01, 0.5):
        engine = OutputError("x20", error, error, error, 1.0, "a sample")
        trace = tracing.trace(model.path, model.path, {"x0": noise(4, 64)}, None, context, engine)
        causes[str(error)] = trace.suspects[0].cause if trace.explains(engine) else "library"
    return Description(causes)


def test_an_fp32_engines_error_is_laid_to_tf32_only_if_that_can_cause_it():
    products(20)
    result = run(
        "model=m.onnx", CPU[0], "pipeline=build", f"+stages.blame._target_={__name__}.blame"
    )
    assert result.description.facts == {"0.01": "tf32", "0.5": "library"}


def trace_renamed(model: Model, context: Context) -> Description:
    found = tracing.trace(model.path, Path("built.onnx"), {"x": noise(4, 16)}, None, context)
    return Description({each.node: each.operator for each in found.suspects})


def test_a_node_that_only_moves_values_is_not_blamed_for_one_that_was_rewritten():
    text = "(float[4,16] x) => (float[16,4] y) {{ {0} = MatMul(x, w)\n y = Transpose({0}) }}"
    graphs.write(text.format("other"), "built.onnx", w=noise(16, 16) * np.float32(1.1))
    model = graphs.write(text.format("h"), w=noise(16, 16))
    stage = f"+stages.blame._target_={__name__}.trace_renamed"
    assert run(model, CPU[0], "pipeline=build", stage).description.facts == {"to_h": "MatMul"}
