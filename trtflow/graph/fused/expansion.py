"""Replacing each fused node that has a standard form."""

import inspect
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from trtflow.graph.fused import activations, attention, normalizations, tabular
from trtflow.graph.fused.writer import NoStandardForm, Writer, require
from trtflow.graph.shapes import infer_types

_DOMAIN, _ML = "com.microsoft", "ai.onnx.ml"
_FIRST_OPSET = 11  # with Range, and negative axes
_FORMS: dict[tuple[str, str], Callable[..., Any]] = {
    (_DOMAIN, "Gelu"): activations.gelu,
    (_DOMAIN, "BiasGelu"): activations.gelu,
    (_DOMAIN, "FastGelu"): activations.fast_gelu,
    (_DOMAIN, "QuickGelu"): activations.quick_gelu,
    (_DOMAIN, "FusedMatMul"): activations.matmul,
    (_DOMAIN, "TransposeMatMul"): activations.matmul,
    (_DOMAIN, "FusedGemm"): activations.gemm,
    (_DOMAIN, "FusedConv"): activations.conv,
    ("", "LayerNormalization"): normalizations.layer_norm,
    ("", "SimplifiedLayerNormalization"): normalizations.rms_norm,
    (_DOMAIN, "SkipLayerNormalization"): normalizations.skip_layer_norm,
    (_DOMAIN, "SkipSimplifiedLayerNormalization"): normalizations.skip_rms_norm,
    (_DOMAIN, "EmbedLayerNormalization"): normalizations.embed_layer_norm,
    (_DOMAIN, "Attention"): attention.attention,
    (_DOMAIN, "MultiHeadAttention"): attention.multi_head_attention,
    (_DOMAIN, "RotaryEmbedding"): attention.rotary_embedding,
    (_ML, "Scaler"): tabular.scaler,
    (_ML, "Normalizer"): tabular.normalizer,
    (_ML, "Binarizer"): tabular.binarizer,
    (_ML, "Imputer"): tabular.imputer,
    (_ML, "ArrayFeatureExtractor"): tabular.array_feature_extractor,
    (_ML, "LinearRegressor"): tabular.linear_regressor,
    (_ML, "LinearClassifier"): tabular.linear_classifier,
}


def expand(model: ir.Model) -> list[str]:
    """The operators that were replaced, in a model whose types have been inferred."""
    if all(node.domain == _ML for node in model.graph) or "" not in model.opset_imports:
        # No node depends on the standard opset, so sklearn-onnx gives an early one, or none.
        model.opset_imports[""] = max(model.opset_imports.get("", 0), _FIRST_OPSET)
    opset, replaced = model.opset_imports[""], []
    # A form can depend on a shape, which is known only once the nodes ahead are standard.
    while done := [node for node in _fused_nodes(model, opset) if _replace(node, opset)]:
        replaced += [node.op_type for node in done]
        passes.NameFixPass()(model)
        infer_types(model)
    if replaced:
        passes.RemoveUnusedNodesPass()(model)
        passes.RemoveUnusedOpsetsPass()(model)
    return list(dict.fromkeys(replaced))


def _fused_nodes(model: ir.Model, opset: int) -> list[ir.Node]:
    return [
        node
        for node in model.graph.all_nodes()
        if (node.domain, node.op_type) in _FORMS
        and opset >= _FIRST_OPSET
        and not (node.op_type == "LayerNormalization" and opset >= 17)
    ]


def _replace(fused: ir.Node, opset: int) -> bool:
    op, graph = Writer(fused, opset), fused.graph
    assert graph is not None
    used = [value for value in fused.outputs if value.uses() or value.is_graph_output()]
    try:
        results = dict(zip(fused.outputs, _standard_form(op), strict=False))
        require(all(results.get(value) is not None for value in used))
    except NoStandardForm:
        for node in op.nodes:
            node.resize_inputs(0)
        return False
    for value in op.constants:
        graph.register_initializer(value)
    if last := results[fused.outputs[0]].producer():
        last.name = fused.name
    replacements = [results[value] for value in used]
    ir.convenience.replace_nodes_and_values(graph, fused, [fused], op.nodes, used, replacements)
    return True


def _standard_form(op: Writer) -> list[Any]:
    """A value for each output, or None. An input that the form lacks is a use that it can't write."""
    form = _FORMS[op.fused.domain, op.fused.op_type]
    try:
        inspect.signature(form).bind(op, *op.fused.inputs)
    except TypeError:
        raise NoStandardForm from None
    results = form(op, *op.fused.inputs)
    return results if isinstance(results, list) else [results]
