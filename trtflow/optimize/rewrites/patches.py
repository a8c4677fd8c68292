"""A convolution whose stride is its filter's size, as a product.

Its patches don't overlap, so a Reshape and a Transpose make each one a row, and the filters are a
matrix. On an image's few channels, TensorRT-RTX's convolution takes up to twenty times as long.
"""

import math

import onnx_ir as ir

from trtflow.optimize.building import Builder, const, in_blocks, ints, sizes
from trtflow.optimize.matching import convolution, reaches, require

ROOTS = ("Conv",)


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    conv = convolution(y)
    require(conv.kernel == conv.strides and not any(conv.pads), "its patches overlap")
    require(conv.groups == 1 and conv.channels < 16, "it has channels enough")
    require(math.prod(conv.kernel) >= 16, "its patches are small")

    size = sizes(op, conv.x, 2, 4)
    kernel = ints(op, *conv.kernel)
    whole = op.Slice(conv.x, ints(op, 0, 0), op.Mul(op.Div(size, kernel), kernel), ints(op, 2, 3))
    blocks = in_blocks(op, whole, conv.channels, conv.kernel)
    matrix = conv.filters.reshape(len(conv.filters), -1).T
    rows = op.Reshape(op.Transpose(blocks, perm=[0, 2, 4, 1, 3, 5]), ints(op, 0, 0, 0, len(matrix)))
    product = op.Add(op.MatMul(rows, const(op, matrix)), const(op, conv.bias))
    if not reaches(y, "Reshape", ()):
        return op.Transpose(product, perm=[0, 3, 1, 2])
    # The model goes on to make tokens of the image. In this order, its steps and these cancel.
    count = op.Mul(sizes(op, product, 1, 2), sizes(op, product, 2, 3))
    tokens = op.Reshape(product, op.Concat(ints(op, 0), count, ints(op, len(conv.bias)), axis=0))
    shape = op.Concat(ints(op, 0, 0), sizes(op, product, 1, 3), axis=0)
    return op.Reshape(op.Transpose(tokens, perm=[0, 2, 1]), shape)
