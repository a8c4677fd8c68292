"""A layer normalization ahead of `gelu_product`'s convolution, on a matrix of rows.

It treats each row alone, so the Reshape may come first. With the Reshape after it, TensorRT-RTX cuts
it into two kernels, and gives its other readers a layout that takes them four times as long.
"""

import onnx_ir as ir

from trtflow.optimize.building import Builder, copy_of, ints
from trtflow.optimize.matching import is_last_axis, operand, rank, reaches, require, weight

ROOTS = ("LayerNormalization",)


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    require(reaches(y, "Conv", ("Reshape",), 2), "no convolution reads its rows")
    require(len(node.outputs) == 1 and (rank(y) or 0) > 2, "it gives no plain tensor of tokens")
    require(is_last_axis(node.attributes.get_int("axis", -1), y), "it is over other axes")
    scale = weight(node.inputs[1])
    require(all(rank(each) == 1 for each in node.inputs[1:]), "its weights differ between rows")
    require(scale is not None and scale.size > 1, "its width is not known")
    assert scale is not None

    rows = op.Reshape(operand(node), ints(op, -1, scale.size))
    normalized = copy_of(op, node, [rows, *node.inputs[1:]], axis=-1)
    return op.Reshape(normalized, op.Shape(operand(node)), allowzero=1)
