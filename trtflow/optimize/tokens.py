"""Nodes that treat each token alone, in a tensor of batch, tokens and channels."""

import onnx_ir as ir

from trtflow.optimize.matching import integers, is_last_axis, rank

_ELEMENTWISE = "Add Sub Mul Div Pow Sqrt Reciprocal Erf Tanh Sigmoid Relu Gelu Identity Cast"
_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")
TOKENWISE = ("MatMul", "ReduceMean", *_NORMALIZATIONS, *_ELEMENTWISE.split())


def is_tokenwise(node: ir.Node) -> bool:
    """Its operands of rank 3 hold tokens; the others are the same for every token."""
    result = node.outputs[0]
    if node.op_type not in TOKENWISE or node.domain or len(node.outputs) > 1 or rank(result) != 3:
        return False
    if node.op_type == "MatMul":
        return rank(node.inputs[1]) == 2
    if node.op_type == "ReduceMean":
        axes = integers(node, "axes", 1) or []
        return rank(node.inputs[0]) == 3 and len(axes) == 1 and is_last_axis(axes[0], result)
    if node.op_type in _NORMALIZATIONS:
        over_channels = is_last_axis(node.attributes.get_int("axis", -1), result)
        return over_channels and all(rank(each) == 1 for each in filter(None, node.inputs[1:]))
    return all(rank(each) in (0, 1, 3) for each in node.inputs)
