"""A hidden width that misses the tensor cores, filled up with zeros.

Between two convolutions or two products, with at most an activation in between, a channel that the
second one weighs by zero changes nothing.
"""

import numpy as np
import onnx_ir as ir

from trtflow.optimize.building import Builder, const, copy_of, standing_for
from trtflow.optimize.matching import convolution, is_private, linear, made_by, operand, require

ROOTS = ("Conv", "MatMul", "Gemm")
_ACTIVATIONS = "Relu LeakyRelu Clip Gelu Sigmoid Tanh HardSwish HardSigmoid Elu Selu Mish Softplus"
_FEWEST = 33  # below that, a layer's time is that of its launch


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    hidden = operand(node)
    require(is_private(hidden), "the channels have other readers")
    if activation := made_by(hidden, *_ACTIVATIONS.split()):
        hidden = operand(activation)
        require(is_private(hidden), "the channels have other readers")

    def activated(value: ir.Value) -> ir.Value:
        return copy_of(op, activation, [value, *activation.inputs[1:]]) if activation else value

    if node.op_type == "Conv":
        first, second = convolution(hidden), convolution(y)
        require(first.groups == second.groups == 1, "it has groups")
        spare = _spare(second.channels, 8 if first.kernel == second.kernel == (1, 1) else 32)
        weights = (const(op, _filled(each, 0, spare)) for each in (first.filters, first.bias))
        wide = activated(copy_of(op, first.node, [first.x, *weights]))
        filters = const(op, _filled(second.filters, 1, spare))
        return copy_of(op, node, [wide, filters, *node.inputs[2:]])

    up, down = linear(hidden), linear(y)
    spare = _spare(len(down.matrix), 8)
    product = standing_for(op.MatMul(up.x, const(op, _filled(up.matrix, 1, spare))), *up.nodes)
    wide = standing_for(op.Add(product, const(op, _filled(up.bias, 0, spare))), *up.nodes)
    matrix = _filled(down.matrix, 0, spare)
    matrix = matrix.T if node.attributes.get_int("transB") else matrix
    return copy_of(op, node, [activated(wide), const(op, matrix), *node.inputs[2:]])


def _spare(width: int, multiple: int) -> int:
    require(width >= _FEWEST and width % multiple, "its width suits the tensor cores")
    return -width % multiple


def _filled(array: np.ndarray, axis: int, spare: int) -> np.ndarray:
    return np.pad(array, [(0, spare * (each == axis)) for each in range(array.ndim)])
