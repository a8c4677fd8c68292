"""Q, K and V, each from a product of its own, where the model cuts all three from one.

(x W + b)[..., i n : (i + 1) n] = x Wᵢ + bᵢ. TensorRT-RTX joins the three products again, in the
form that its attention can read in place.
"""

import numpy as np
import onnx_ir as ir

from trtflow.optimize.building import Builder, const, ints, standing_for
from trtflow.optimize.matching import (
    NoMatch,
    agree,
    integers,
    linear,
    operand,
    rank,
    require,
    source,
    weight,
)

ROOTS = ("Squeeze", "Gather")


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    stacked, index = _taken(node)
    transpose = source(stacked, "Transpose")
    require(integers(transpose, "perm", 1) == [2, 0, 3, 1, 4], "it does not stack heads")
    cut = operand(transpose)
    product = operand(source(cut, "Reshape"))
    require(rank(product) == 3 and agree(product, cut, 2), "more than the channels are cut")
    assert cut.shape is not None
    parts, heads = cut.shape[2:4]
    if parts != 3 or not isinstance(heads, int):
        raise NoMatch("it is not three parts with a fixed number of heads")
    layer = linear(product)

    matrix, bias = (np.split(each, 3, axis=-1)[index] for each in (layer.matrix, layer.bias))
    own = standing_for(op.MatMul(layer.x, const(op, matrix)), layer.nodes[0])
    if len(layer.nodes) > 1:
        own = standing_for(op.Add(own, const(op, bias)), layer.nodes[1])
    shape = ints(op, 0, 0, heads, len(bias) // heads)
    return op.Transpose(op.Reshape(own, shape), perm=[0, 2, 1, 3])


def _taken(node: ir.Node) -> tuple[ir.Value, int]:
    """The tensor of whose first axis this node gives one entry, and which one."""
    if node.op_type == "Gather":
        index = weight(node.inputs[1])
        if index is None or index.ndim or node.attributes.get_int("axis"):
            raise NoMatch("it takes no single entry of the first axis")
        return operand(node), int(index)
    require(integers(node, "axes", 1) == [0], "it drops another axis")
    part = source(node.inputs[0], "Split", "Slice")
    if part.op_type == "Split":
        is_even = len(part.outputs) == 3 and integers(part, "split", 1) in (None, [1, 1, 1])
        require(is_even and not part.attributes.get_int("axis"), "it splits otherwise")
        return operand(part), part.outputs.index(operand(node))
    starts = integers(part, "starts", 1)
    if starts not in ([0], [1], [2]) or not starts or integers(part, "axes", 3) != [0]:
        raise NoMatch("it slices otherwise")
    return operand(part), starts[0]
