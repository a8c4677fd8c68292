"""The sum of two 1x1 convolutions, as one over both inputs.

A x + B y = [A B] [x; y]. This is how a ResNet's first block in each stage ends. The wide sum is then
written once, and no kernel reads a residual that may race.
"""

import numpy as np
import onnx_ir as ir

from trtflow.optimize.building import END, Builder, const, ints
from trtflow.optimize.matching import Convolution, agree, convolution, is_private, operand, require

ROOTS = ("Add",)


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    terms = [operand(node, index) for index in range(2)]
    first, second = map(convolution, terms)
    require(all(map(is_private, terms)) and terms[0] is not terms[1], "they have other readers")
    for conv in (first, second):
        require(conv.kernel == (1, 1) and conv.groups == 1 and not any(conv.pads), "it is not 1x1")
    require(agree(terms[0], terms[1], 4), "one may be broadcast to the other")
    require(first.channels + second.channels < len(first.filters), "joining them costs more")

    both = op.Concat(_strided(op, first), _strided(op, second), axis=1)
    filters = np.concatenate([first.filters, second.filters], axis=1)
    return op.Conv(both, const(op, filters), const(op, first.bias + second.bias))


def _strided(op: Builder, conv: Convolution) -> ir.Value:
    if conv.strides == (1, 1):
        return conv.x
    bounds = ints(op, 0, 0), ints(op, END, END)
    return op.Slice(conv.x, *bounds, ints(op, 2, 3), ints(op, *conv.strides))
