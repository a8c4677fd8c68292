"""Folding quantized constants that the builder refuses into the floats that they stand for."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

_OPSET = 21  # takes every earlier form of Q and DQ


def quantized_biases(model: ir.Model) -> list[ir.Node]:
    """Quantizers store these as int32, which TensorRT does not dequantize."""
    return [
        node
        for node in _dequantized_constants(model)
        if node.inputs[0] is not None and node.inputs[0].dtype == ir.DataType.INT32
    ]


def quantized_weights(model: ir.Model, operators: Collection[str]) -> list[ir.Node]:
    return [
        node
        for node in _dequantized_constants(model)
        if any(user.op_type in operators for user in node.outputs[0].consumers())
    ]


def _dequantized_constants(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in model.graph.all_nodes()
        if node.op_type == "DequantizeLinear"
        and _is_constant(node.outputs[0])
        and not node.outputs[0].is_graph_output()
    ]


def _is_constant(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or node.op_type not in ("QuantizeLinear", "DequantizeLinear", "Identity"):
        return value.is_initializer()
    return all(each is None or _is_constant(each) for each in node.inputs)


def fold(model: ir.Model, nodes: Collection[ir.Node]) -> None:
    for node in dict.fromkeys(nodes):
        result, graph = node.outputs[0], node.graph
        assert graph is not None
        tensor = ir.Tensor(_evaluated(result))
        folded = ir.val(result.name, tensor.dtype, tensor.shape, const_value=tensor)
        result.replace_all_uses_with(folded)
        graph.remove(node, safe=True)
        graph.register_initializer(folded)
    RemoveUnusedNodesPass()(model)


def _evaluated(value: ir.Value) -> np.ndarray:
    from onnx.reference import ReferenceEvaluator

    if (node := value.producer()) is None:
        assert value.const_value is not None
        return value.const_value.numpy()
    proto = ir.to_proto(node)
    proto.domain = ""
    inputs = {str(each.name): _evaluated(each) for each in node.inputs if each is not None}
    (result,) = ReferenceEvaluator(proto, opsets={"": _OPSET}).run(None, inputs)
    return np.asarray(result)
