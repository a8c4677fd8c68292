"""A product and the GELU after it, as a 1x1 convolution over images of one pixel.

x W + b is that convolution, with each row of x as an image. TensorRT-RTX has a convolution kernel
that applies the tanh form at no cost; its products take half as long again with it.
"""

import onnx_ir as ir

from trtflow.optimize.building import Builder, const, copy_of, ints, sizes, standing_for
from trtflow.optimize.matching import is_private, linear, made_by, operand, require

ROOTS = ("Gelu",)


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    require(node.attributes.get_string("approximate") == "tanh", "it is not the tanh form")
    tokens = (y.shape or ())[1:-1]
    require(any(size != 1 for size in tokens), "for one token a sample, the product is faster")
    product = operand(node)
    require(is_private(product), "the product has other readers")
    if reshape := made_by(product, "Reshape"):  # as a Gemm needs
        product = operand(reshape)
        require(is_private(product), "the product has other readers")
    layer = linear(product)
    inputs, outputs = layer.matrix.shape
    require(inputs % 8 == outputs % 8 == 0, "its widths miss the tensor cores")

    shape = op.Concat(sizes(op, layer.x, 0, -1), ints(op, outputs), axis=0)
    pixels = op.Reshape(layer.x, ints(op, -1, inputs, 1, 1))
    filters = const(op, layer.matrix.T[..., None, None])
    convolved = standing_for(op.Conv(pixels, filters, const(op, layer.bias)), *layer.nodes)
    rows = op.Reshape(copy_of(op, node, [convolved]), shape, allowzero=1)
    return copy_of(op, reshape, [rows, reshape.inputs[1]]) if reshape else rows
