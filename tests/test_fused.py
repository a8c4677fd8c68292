# ruff: noqa: E501
"""ONNX Runtime's fused operators in standard form, against its own kernels."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphs
from conftest import RIGHT, run
from graphs import noise
from trtflow.graph import io
from trtflow.graph.fused.expansion import expand
from trtflow.graph.session import Session
from trtflow.graph.shapes import infer_types

X = noise(2, 5, 16)
MASK = np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]], np.int32)
IDS = np.array([[3, 1, 4, 1, 5], [2, 6, 0, 3, 6]], np.int32)
ARRAYS = {
    "x": X,
    "k": noise(2, 7, 16),
    "v": noise(2, 7, 16, seed=1),
    "heads": noise(2, 4, 3, 4),
    "other_heads": noise(2, 4, 3, 4, seed=1),
    "past": noise(2, 2, 4, 3, 4),
    "scores": noise(1, 4, 5, 5),
    "row": noise(16),
    "shift": noise(16, seed=1),
    "square": noise(16, 16),
    "flat": noise(5, 16),
    "qkv": noise(16, 48, scale=0.3),
    "qkv_bias": noise(48),
    "narrow": noise(16, 32, scale=0.3),
    "narrow_bias": noise(32),
    "table": noise(7, 16),
    "image": noise(1, 4, 6, 6),
    "filter": noise(4, 4, 1, 1),
    "rows": np.concatenate([noise(9, 4), np.zeros((1, 4), np.float32)]),
    "four": noise(4),
    "cos": noise(9, 2),
    "sin": noise(9, 2, seed=1),
    "cos1": noise(9, 1),
    "sin1": noise(9, 1, seed=1),
    "ids": IDS,
    "places": IDS.astype(np.int64),
    "offset": np.array([2]),
    "mask": MASK,
    "key_mask": np.array([[1] * 7, [1] * 4 + [0] * 3], np.int32),
    "long_mask": np.concatenate([MASK[:, :3], MASK], 1),
    "pairs_mask": np.tril(np.ones((2, 5, 5), np.int32)),
    "ends": np.array([3, 5], np.int32),
    "ends_starts": np.array([4, 5, 1, 2], np.int32),
}
USES = """
y = Gelu(x)
y = BiasGelu(x, row)
y = FastGelu(x, row)
y = QuickGelu(x)
y = QuickGelu<alpha=1.0>(x)
y = FusedMatMul<alpha=0.5, transB=1>(x, k)
y = FusedMatMul<transA=1>(k, v)
y = FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(heads, other_heads)
y = FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(flat, square, row)
y = FusedConv<activation="Clip", activation_params=[0.0, 0.5]>(image, filter, four)
y = FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4], strides=[2, 2]>(image, filter)
y = FusedConv<activation="Relu">(image, filter, four, image)
y = SkipLayerNormalization(x, x, row)
y, "", "", sum = SkipLayerNormalization<epsilon=0.1>(x, x, row, shift, row)
y, "", "", sum = SkipSimplifiedLayerNormalization<epsilon=0.1>(x, x, row, shift)
y, lengths = EmbedLayerNormalization(ids, ids, table, table, table, row, shift, mask)
y, lengths, sum = EmbedLayerNormalization(ids, "", table, table, "", row, shift, "", ids)
y = Attention<num_heads=4>(x, qkv, qkv_bias)
y = Attention<num_heads=4, scale=0.3>(x, qkv, qkv_bias, mask, "", scores)
y = Attention<num_heads=4, mask_filter_value=-2.0>(x, qkv, qkv_bias, ends)
y = Attention<num_heads=4>(x, qkv, qkv_bias, ends_starts)
y = Attention<num_heads=4>(x, qkv, qkv_bias, pairs_mask)
y = Attention<num_heads=2, qkv_hidden_sizes=[12, 12, 8]>(x, narrow, narrow_bias)
y, present = Attention<num_heads=4, unidirectional=1>(x, qkv, qkv_bias, long_mask, past)
y = MultiHeadAttention<num_heads=4>(x, k, v, qkv_bias, key_mask)
y = MultiHeadAttention<num_heads=4>(x, heads, other_heads)
y, keys, values = MultiHeadAttention<num_heads=4, unidirectional=1>(x, x, x, qkv_bias, "", "", heads, other_heads)
y = RotaryEmbedding(x, places, cos, sin)
y = RotaryEmbedding<interleaved=1>(heads, offset, cos, sin)
y = RotaryEmbedding<rotary_embedding_dim=2, num_heads=4>(x, places, cos1, sin1)
""".strip().splitlines()


TABULAR = """
y = Scaler<offset=[1.0], scale=[0.5]>(ids)
y = Scaler<offset=[1.0, 2.0, 3.0, 4.0], scale=[0.5, 1.0, 2.0, 3.0]>(rows)
y = Normalizer<norm="L1">(rows)
y = Normalizer<norm="L2">(rows)
y = Normalizer<norm="MAX">(rows)
y = Binarizer<threshold=0.5>(rows)
y = Imputer<imputed_value_floats=[1.0, 2.0, 3.0, 4.0], replaced_value_float=0.0>(rows)
y = ArrayFeatureExtractor(row, places)
y = ArrayFeatureExtractor(x, offset)
y = LinearRegressor<coefficients=[1.0, 2.0, 3.0, 4.0], intercepts=[0.5]>(rows)
label, y = LinearClassifier<classlabels_ints=[7, 3], coefficients=[1.0, 2.0, 3.0, 4.0, -4.0, 1.0, 0.0, 2.0], intercepts=[0.5, 1.0], post_transform="LOGISTIC">(rows)
label, y = LinearClassifier<classlabels_ints=[7, 3], coefficients=[1.0, 2.0, 3.0, 4.0, -4.0, 1.0, 0.0, 2.0], intercepts=[0.5, 1.0], post_transform="SOFTMAX">(rows)
""".strip().splitlines()


def single(line, opset):
    node = onnx.parser.parse_node(line)
    inputs = {name: ARRAYS[name] for name in node.input if name}
    model = onnx.helper.make_model(
        onnx.helper.make_graph(
            [node],
            "g",
            [
                onnx.helper.make_tensor_value_info(
                    name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
                )
                for name, array in inputs.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        ),
        opset_imports=[onnx.helper.make_opsetid("", opset)],
        ir_version=9,
    )
    onnx.save(model, "m.onnx")
    return io.load(Path("m.onnx")), inputs


def outputs_of(model, inputs):
    return Session(ir.to_proto(model).SerializeToString(), optimize=False)(inputs)


@pytest.mark.parametrize(
    ("line", "opsets"),
    [(line.replace("= ", "= com.microsoft.", 1), (11, 18)) for line in USES]
    + [(line.replace("= ", "= ai.onnx.ml.", 1), (11, 18)) for line in TABULAR]
    + [("y = SimplifiedLayerNormalization<epsilon=0.1>(x, row)", (11, 18))]
    + [("y = LayerNormalization<axis=1>(x, flat, flat)", (14,))],
)
def test_the_standard_form_gives_what_the_kernel_does(line, opsets):
    for opset in opsets:
        model, inputs = single(line, opset)
        right = outputs_of(model, inputs)
        infer_types(model)
        assert expand(model)
        assert all(onnx.defs.has(n.op_type, opset) and not n.domain for n in model.graph)
        got = outputs_of(model, inputs)
        for name, array in right.items():
            np.testing.assert_allclose(got[name], array, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "line",
    [
        "y, mean = com.microsoft.SkipLayerNormalization(x, x, row)",
        "y = com.microsoft.Attention<num_heads=4, do_rotary=1>(x, qkv, qkv_bias)",
        "y = com.microsoft.MultiHeadAttention<num_heads=4>(past)",
    ],
)
def test_a_use_with_no_standard_form_is_left_whole(line):
    model, _ = single(line, 18)
    infer_types(model)
    assert not expand(model) and len(model.graph) == 1
    assert {user for each in model.graph.inputs for user in each.consumers()} == {model.graph[0]}


def test_an_optimized_bert_is_one_plain_engine_and_its_ids_are_in_range():
    model = graphs.write(
        """(int32[batch,length] ids, int32[batch,length] mask) => (float[batch,length,16] y) {
            e, ends = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", one, b, mask)
            a = com.microsoft.Attention<num_heads=2>(e, qkv, qkv_bias, ends)
            n = com.microsoft.SkipLayerNormalization(a, e, one, b)
            h = MatMul(n, w)
            g = com.microsoft.BiasGelu(h, b)
            y = MatMul(g, w) }""",
        opset=14,
        words=noise(50, 16),
        places=noise(8, 16),
        one=np.ones(16, np.float32),
        b=noise(16, scale=0.1),
        qkv=noise(16, 48, scale=0.2),
        qkv_bias=noise(48, scale=0.1),
        w=noise(16, 16, scale=0.2),
    )
    result = run(model, "+dims.batch=2", "+dims.length=8", "precision=fp16")
    assert (result.status, result.engine.path.name) == (RIGHT, "model.engine")
    assert "Attention" not in result.network.operators
    assert not {"to_h", "to_y"} & {each.node for each in result.conversion.kept}
    assert result.conversion.arithmetic["fp16"] > 0.8 and result.validation.error > 0


def test_the_reference_keeps_the_fused_kernel(monkeypatch):
    from trtflow.graph.fused import expansion

    monkeypatch.setitem(expansion._FORMS, ("com.microsoft", "Gelu"), lambda op, x: op.Relu(x))
    model = graphs.write("(float[4,16] x) => (float[4,16] y) { y = com.microsoft.Gelu(x) }")
    with pytest.raises(Exception, match="does not match the model"):
        run(model, "backend=onnxruntime")
