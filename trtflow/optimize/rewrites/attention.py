"""Attention scores as Q Kᵀ times one number, with K transposed by one node.

(a Q)(b K)ᵀ = ab Q Kᵀ. PyTorch's exporters scale both Q and K, and the newer one also transposes K
between two Reshapes. TensorRT-RTX's fused attention takes in a scale on the scores, but copies Q and
K for each of those steps.
"""

import onnx_ir as ir

from trtflow.graph.nodes import is_float
from trtflow.optimize.building import Builder, const, copy_of, standing_for
from trtflow.optimize.matching import (
    either_order,
    integers,
    made_by,
    operand,
    rank,
    reaches,
    require,
    weight,
)

ROOTS = ("MatMul",)
_ON_SCORES = ("Add", "Mul", "Div", "Where", "Reshape", "Cast")


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    require(is_float(y) and weight(node.inputs[1]) is None, "it is no product of fp32 activations")
    require(reaches(y, "Softmax", _ON_SCORES), "no Softmax follows")
    (queries, first), (keys, second) = (_unscaled(operand(node, index)) for index in range(2))
    untransposed = _behind_flat_transpose(keys)
    scalings = [scaling for scaling in (first, second) if scaling]
    require(scalings or untransposed is not None, "it has that form already")

    if untransposed is not None:
        keys = op.Transpose(untransposed, perm=[0, 1, 3, 2])
    scores = copy_of(op, node, [queries, keys])
    if not scalings:
        return scores
    scale = const(op, 1.0)
    for scaling, factor in scalings:
        scale = copy_of(op, scaling, [scale, factor])
    return standing_for(op.Mul(scores, scale), *(scaling for scaling, _ in scalings))


def _unscaled(value: ir.Value) -> tuple[ir.Value, tuple[ir.Node, ir.Value] | None]:
    """It without its scale, and the node that scales it with the factor."""
    if node := made_by(value, "Mul", "Div"):
        orders = list(either_order(node))
        for scaled, factor in orders if node.op_type == "Mul" else orders[:1]:
            if factor.shape is not None and list(factor.shape) in ([], [1]):
                return scaled, (node, factor)
    return value, None


def _behind_flat_transpose(value: ir.Value) -> ir.Value | None:
    """K, in Reshape(Transpose(Reshape(K, [-1, s, d])), [b, h, d, s]) with K's own b, h, s and d."""
    outer = made_by(value, "Reshape")
    transpose = outer and made_by(operand(outer), "Transpose")
    inner = transpose and made_by(operand(transpose), "Reshape")
    if not (outer and transpose and inner) or integers(transpose, "perm", 1) != [0, 2, 1]:
        return None
    keys = operand(inner)
    flat, back = (_axes_of(keys, operand(each, 1)) for each in (inner, outer))
    return keys if rank(keys) == 4 and flat == [-1, 2, 3] and back == [0, 1, 3, 2] else None


def _axes_of(tensor: ir.Value, shape: ir.Value | None) -> list[int | None]:
    """For each size in `shape`, the axis of the 4-D tensor that it is read from; -1 for a -1."""
    if (array := weight(shape)) is not None:
        return [-1 if size == -1 else None for size in array.reshape(-1)]
    node = made_by(shape, "Shape", "Slice", "Concat")
    if node and node.op_type == "Concat":
        return [axis for part in node.inputs for axis in _axes_of(tensor, part)]
    if node and node.op_type == "Shape" and operand(node) is tensor:
        return list(range(4)[node.attributes.get_int("start") : node.attributes.get_int("end")])
    if node and node.op_type == "Slice" and len(node.inputs) < 5:
        starts, ends = integers(node, "starts", 1), integers(node, "ends", 2)
        whole = _axes_of(tensor, node.inputs[0])
        if starts and ends and None not in whole:
            return whole[starts[0] : ends[0]]
    return [None]
