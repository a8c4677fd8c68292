"""The biases of Q, K and V, moved into their weights.

A layer normalization gives z g + h, where the n values of z sum to 0. So with u = z + c,

    (z g + h) W + b = u (g W + t),   where t = ((h W + b) / c - Σᵢ gᵢ Wᵢ) / n is added to every row.

With no bias, TensorRT-RTX makes one product of the three, and its attention reads that in place.
With one, it copies Q, K and V.
"""

import numpy as np
import onnx_ir as ir

from trtflow.optimize.building import Builder, const, copy_of, standing_for
from trtflow.optimize.matching import (
    Linear,
    NoMatch,
    is_last_axis,
    linear,
    operand,
    reaches,
    require,
    source,
    weight,
)

ROOTS = ("Add",)
_SHIFT = 0.25  # c. A larger one costs z its digits, and a smaller one those of the weights
_SHIFTED = "trtflow.shifted"
_TO_HEADS = ("Reshape", "Transpose", "Split", "Slice", "Squeeze", "Gather")


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    require(reaches(y, "Reshape", _TO_HEADS), "it is not cut into heads")
    require(reaches(y, "MatMul", _TO_HEADS), "no attention follows")
    layer = linear(y)
    norm = source(layer.x, "LayerNormalization")
    require(layer.x is norm.outputs[0], "it reads the normalization's statistics")
    require(is_last_axis(norm.attributes.get_int("axis", -1), layer.x), "it is over other axes")
    matrix = _with_bias(layer, norm)

    if _SHIFTED not in norm.meta:  # Q, K and V share it
        ones = np.ones(len(matrix))
        inputs = [operand(norm), const(op, ones), const(op, ones * _SHIFT)]
        norm.meta[_SHIFTED] = copy_of(op, norm, inputs)
    return standing_for(op.MatMul(norm.meta[_SHIFTED], const(op, matrix)), *layer.nodes)


def _with_bias(layer: Linear, norm: ir.Node) -> np.ndarray:
    scale, count = weight(norm.inputs[1]), len(layer.matrix)
    has_offset = len(norm.inputs) > 2 and norm.inputs[2] is not None
    offset = weight(norm.inputs[2]) if has_offset else np.zeros(count, np.float32)
    if scale is None or offset is None or not scale.shape == offset.shape == (count,):
        raise NoMatch("the normalization's weights are not constant")
    scaled = scale[:, None] * layer.matrix
    bias = offset @ layer.matrix + layer.bias
    return scaled + (bias / _SHIFT - scaled.sum(0)) / count
