"""A layer normalization that is spelled out, as one node.

(x - mean(x)) / √(mean((x - mean(x))²) + ε) · scale + bias, over the last axis. Opsets before 17 have
no operator for it.
"""

import onnx_ir as ir

from trtflow.graph.nodes import is_float
from trtflow.optimize.building import Builder, const
from trtflow.optimize.matching import (
    NoMatch,
    either_order,
    integers,
    is_last_axis,
    made_by,
    operand,
    require,
    scalar,
    source,
    weight,
)

ROOTS = ("Add",)


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    require(is_float(y), "it is not in fp32")
    scaled, bias = _and_constant(node)
    normalized, scale = _and_constant(source(scaled, "Mul"))
    scales, biases = weight(scale), weight(bias)
    assert scales is not None and biases is not None
    require(scales.ndim == 1 and scales.size > 1, "the scale is not one for each channel")
    require(biases.shape == scales.shape, "the bias is not one for each channel")

    centred, deviation = _quotient(normalized)
    variance, epsilon = _and_constant(source(operand(source(deviation, "Sqrt")), "Add"))
    require(scalar(epsilon) is not None, "epsilon is not one number")
    x = _centred(centred)
    require(_centred(_squared(_averaged(variance))) is x, "it is another tensor's variance")
    return op.LayerNormalization(
        x, const(op, scales), const(op, biases), axis=-1, epsilon=scalar(epsilon)
    )


def _and_constant(node: ir.Node) -> tuple[ir.Value, ir.Value]:
    for first, second in either_order(node):
        if weight(second) is not None:
            return first, second
    raise NoMatch(f"the {node.op_type} has no constant operand")


def _quotient(value: ir.Value) -> tuple[ir.Value, ir.Value]:
    node = source(value, "Div", "Mul")
    if node.op_type == "Div":
        return operand(node), operand(node, 1)
    for first, second in either_order(node):
        if reciprocal := made_by(second, "Reciprocal"):
            return first, operand(reciprocal)
    raise NoMatch("nothing is divided")


def _centred(value: ir.Value) -> ir.Value:
    x, mean = (operand(source(value, "Sub"), index) for index in range(2))
    require(_averaged(mean) is x, "another tensor's mean is subtracted")
    return x


def _squared(value: ir.Value) -> ir.Value:
    node = source(value, "Pow", "Mul")
    base, other = node.inputs
    require(scalar(other) == 2 if node.op_type == "Pow" else base is other, "it is no square")
    return operand(node)


def _averaged(value: ir.Value) -> ir.Value:
    node = source(value, "ReduceMean")
    axes = integers(node, "axes", 1) or []
    require(len(axes) == 1 and is_last_axis(axes[0], operand(node)), "it is over other axes")
    require(node.attributes.get_int("keepdims", 1), "the mean drops its axis")
    return operand(node)
