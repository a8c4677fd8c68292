"""The optimize stage in the pipeline: its defaults, its record, and the original names."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
import transformer
import trtflow
from conftest import RIGHT, cli, refused, run, statuses
from graphs import noise
from trtflow.artifacts import Library
from trtflow.backends.tensorrt import library
from trtflow.graph import io
from trtflow.optimize import catalog
from trtflow.precision import tables

SIZES = ["+dims.batch=[1,2,3]", "+dims.length=[1,5,9]", "batching.max_sizes=1"]
FIXED = ["+dims.batch=2", "+dims.length=5"]
EVERY = f"optimize.rewrites=[{','.join(catalog.REWRITES)}]"


def cnn():
    """A stem, a residual block with narrow groups and a shortcut, and an odd hidden width."""
    return graphs.write(
        """(float[batch,3,height,width] x) => (float[batch,8,?,?] y) {
        stem = Conv<strides=[2,2], pads=[3,3,3,3]>(x, a, b)
        r = Relu(stem)
        grouped = Conv<group=16, pads=[1,1,1,1]>(r, g)
        up = Conv(grouped, c)
        across = Conv(r, d)
        sum = Add(up, across)
        hidden = Conv(sum, e)
        active = Relu(hidden)
        y = Conv(active, f) }""",
        a=noise(64, 3, 7, 7, scale=0.1),
        b=noise(64),
        g=noise(64, 4, 3, 3, scale=0.2),
        c=noise(160, 64, 1, 1, scale=0.1),
        d=noise(160, 64, 1, 1, scale=0.1, seed=1),
        e=noise(43, 160, 1, 1, scale=0.1),
        f=noise(8, 43, 1, 1, scale=0.1),
    )


def patches():
    return graphs.write(
        """(float[batch,3,height,width] x) => (float[batch,8,?,?] y) {
        embedded = Conv<strides=[4,4]>(x, a)
        y = Tanh(embedded) }""",
        a=noise(8, 3, 4, 4, scale=0.1),
    )


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_transformer_is_rewritten_by_default_and_checked_against_the_original(exporter):
    model = transformer.write(exporter, fused=exporter == "dynamo", token=0, gelu="Gelu")
    result = run(model, *SIZES, "precision=fp16", "convert.scales=[normal]")
    assert result.status == RIGHT
    wanted = {"gelu", "attention", "qkv_bias", "token_order", "gelu_product", "unread_rows"}
    assert result.optimization.rewrites.keys() >= wanted
    assert result.model.sha256 == run(model, *FIXED, "pipeline=build").model.sha256
    described = run("pipeline=inspect", f"engine={result.folder}").description
    assert "qkv_bias" in described.facts["rewrites"]


@pytest.mark.parametrize(
    ("write", "wanted"), [(cnn, {"stem", "groups", "channels"}), (patches, {"patches"})]
)
def test_images_of_odd_and_even_sizes(write, wanted):
    sizes = ["+dims.batch=2", "+dims.height=[9,16,21]", "+dims.width=[10,13,18]"]
    result = run(write(), *sizes, "precision=fp16", "convert.scales=[normal]")
    assert result.status == RIGHT
    assert result.optimization.rewrites.keys() >= wanted


@pytest.mark.parametrize(
    ("batch", "words", "is_used"),
    [
        ("batch", ["+dims.batch=[16,16,32]"], True),
        ("batch", ["+dims.batch=[1,32,32]"], False),
        ("16", [], True),
    ],
)
def test_a_rewrite_that_loses_on_small_batches_is_a_default_only_for_large_ones(
    batch, words, is_used
):
    model = graphs.write(
        f"(float[{batch},8,9,9] x) => (float[{batch},8,9,9] y) "
        "{ m = GlobalAveragePool(x)\n c = Conv(m, w)\n y = Mul(x, c) }",
        w=graphs.noise(8, 8, 1, 1),
    )
    result = run(model, *words, "precision=fp16", "pipeline=build")
    assert bool(result.optimization) == is_used


def test_defaults_are_only_for_what_was_measured():
    model = transformer.write(gelu="Gelu")
    assert "gelu" not in run(model, *FIXED, "pipeline=build").optimization.rewrites
    for words in (["backend=onnxruntime"], ["partition.enabled=true"], ["optimize.rewrites=[]"]):
        result = run(model, *FIXED, "pipeline=build", *words)
        assert (statuses(result)["optimize"], result.optimization) == ("skipped", None)
    assert library.rewrites(Library("standard", "10.13"), "fp16") == ()
    assert library.rewrites(Library("rtx", "1.6.1"), "int8") == ()
    assert set(library.rewrites(Library("rtx", "1.6.1"), "fp16")) == set(catalog.REWRITES)


def test_named_rewrites_apply_on_any_backend_and_the_summary_lists_them():
    words = [transformer.write(gelu="Gelu"), *FIXED, "backend=onnxruntime", "~stages.benchmark"]
    done = cli(*words, "tracking.enabled=false", "optimize.rewrites=[qkv_bias,gelu]")
    assert "rewritten, and in how many places: qkv_bias 6" in done.stdout
    assert "gelu is left out, as it is not exact enough for fp32" in done.stdout
    assert "verified: fp32" in done.stdout


def test_mistakes_are_refused_before_any_work():
    assert "qkv_bias" in refused("optimize.rewrites=[qkv_bais]")
    assert "needs the convert stage" in refused("precision=fp16", "~stages.convert")


def test_tanh_gelu_is_left_out_of_a_model_that_feels_it():
    """Near -2.7 the two forms differ by a twentieth of their value."""
    model = graphs.write(
        "(float[4,64] x) => (float[4,64] y) { t = Tanh(x)\n s = Mul(t, k)\n u = Sub(s, c)\n y = Gelu(u) }",
        opset=20,
        k=0.1,
        c=2.7,
    )
    result = run(model, "precision=fp16", "pipeline=build")
    assert result.optimization is None
    assert any("gelu is left out, as it moves" in each for each in result.warnings)
    asked = run(model, "precision=fp16", "pipeline=build", "optimize.rewrites=[gelu]")
    assert asked.optimization.rewrites == {"gelu": 1}


@pytest.mark.parametrize(
    ("pin", "kept", "lowered"),
    [
        ("to_up0", {"to_up0", "to_up0_bias"}, {"to_up1", "to_gelu0"}),
        ("to_q1_bias", {"to_q1", "to_q1_bias"}, {"to_k1", "to_attention_norm1"}),
        ("LayerNormalization", {"to_attention_norm0", "to_mlp_norm1"}, {"to_q0", "to_up1"}),
        ("MatMul", {"to_q0", "to_up1", "to_down1"}, {"to_gelu1", "to_softmax0"}),
        ("to_gelu*", {"to_gelu0", "to_gelu1"}, {"to_up0"}),
    ],
)
def test_pins_go_by_the_original_names(pin, kept, lowered):
    words = [transformer.write(), *FIXED, "precision=fp16", "convert.scales=[normal]"]
    result = run(*words, "backend=onnxruntime", "pipeline=build", EVERY, f"convert.fp32=['{pin}']")
    pinned = {each.node for each in result.conversion.kept if each.reason == "pinned"}
    assert kept <= pinned
    assert not lowered & pinned
    assert all("/" not in each.node for each in result.conversion.kept)


def test_a_pin_names_no_node_that_a_rewrite_made():
    words = [transformer.write(), *FIXED, "precision=fp16", "backend=onnxruntime", EVERY]
    assert "Conv" in refused(*words, "convert.fp32=[Conv]")


def pairs(result):
    return sum(
        node.op_type == "QuantizeLinear" for node in onnx.load(result.engine.path).graph.node
    )


def test_a_calibration_table_serves_the_rewritten_graph_and_the_original():
    np.savez("data.npz", **transformer.inputs(8, 5))
    words = [transformer.write(), *FIXED, "precision=int8", "backend=onnxruntime", "pipeline=build"]
    plain, rewritten = (run(*words, "data=data.npz", *more) for more in ([], [EVERY]))
    assert rewritten.optimization.rewrites.keys() >= {"gelu_product", "norm_rows"}
    assert len(plain.conversion.quantized) == 12
    for source, more in ((plain, [EVERY]), (rewritten, [])):
        result = run(*words, f"convert.table={source.folder / tables.FILE}", *more)
        assert set(result.conversion.quantized) >= set(plain.conversion.quantized)
        assert pairs(result) == pairs(rewritten if more else plain)


@pytest.mark.gpu
def test_layer_times_go_by_the_original_names():
    words = [transformer.write("dynamo", fused=True), *FIXED, "precision=fp16"]
    result = run(*words, "convert.scales=[normal]", "benchmark.layers=true")
    names = {node for layer in result.benchmark.main.layers for node in layer.nodes}
    assert {"to_qkv1", "to_up0", "to_gelu0", "to_mlp_norm1"} <= names
    assert {name for name in names if "/" in name and not name.endswith("/Cast")} == set()


def test_the_rewritten_graph_is_cached_and_can_be_reproduced():
    words = [cnn(), "+dims.batch=1", "+dims.height=12", "+dims.width=12", "pipeline=build"]
    first, again = run(*words), run(*words)
    assert statuses(again)["optimize"] == "cached"
    assert (
        again.optimization == first.optimization == trtflow.Result.read(first.folder).optimization
    )


@pytest.mark.parametrize("inline_limit", [2**29, 0])
def test_a_later_stage_of_the_users_own_can_load_the_graph(inline_limit, monkeypatch):
    monkeypatch.setattr(io, "_INLINE_LIMIT", inline_limit)
    Path("mine.py").write_text("""
import onnx
from trtflow.artifacts import Network
def look(network: Network) -> None:
    assert network.optimization and onnx.load(network.path).graph.initializer
""")
    words = [cnn(), "+dims.batch=1", "+dims.height=12", "+dims.width=12", "precision=fp16"]
    mine = ["+stages.look._target_=mine.look", "+stages.look.before=convert"]
    assert statuses(run(*words, *mine, "pipeline=build"))["look"] == "done"


def test_it_says_why_a_rewrite_was_not_applied():
    words = [transformer.write(gelu="Gelu"), *FIXED, "pipeline=build", "backend=onnxruntime"]
    assert "no rewrite is a default" in run(*words).stages[3].reason
    assert run(*words, "optimize.rewrites=qkv_bias").optimization.rewrites == {"qkv_bias": 6}
    result = run(*words, "optimize.rewrites=[qkv_bias,gelu_product]")
    assert any("nothing matches gelu_product" in each for each in result.warnings)


def test_gelu_is_left_out_if_it_cannot_be_checked():
    transformer.write(gelu="Gelu")
    model = onnx.load("m.onnx")
    model.ir_version = 99  # which ONNX Runtime refuses
    onnx.save(model, "m.onnx")
    result = run("model=m.onnx", *FIXED, "pipeline=build", "precision=fp16")
    assert "gelu" not in result.optimization.rewrites
    assert any("gelu is left out, as ONNX Runtime can't load" in each for each in result.warnings)
