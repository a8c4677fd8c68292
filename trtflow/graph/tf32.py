"""Making a CPU's fp32 products as inexact as a GPU's can be.

TF32 keeps 10 bits of a mantissa, as fp16 does. But a kernel may drop the other bits where fp16 rounds
them, so every operand shrinks a little. Such errors add up through a model, where roundings cancel.
"""

import math

import onnx_ir as ir

from trtflow.graph.facts import WEIGHTED
from trtflow.graph.fused.writer import Writer

_MANTISSA_BITS = 10


def truncate_products(model: ir.Model) -> None:
    """But for depthwise convolutions, which don't run on tensor cores."""
    for node in [node for node in model.graph if _on_tensor_cores(node)]:
        op = Writer(node, model.opset_imports[""])
        for index, value in enumerate(node.inputs[:2]):
            assert value is not None
            node.replace_input_with(index, _truncated(op, value))
        for constant in op.constants:
            model.graph.register_initializer(constant)
        model.graph.insert_before(node, op.nodes)


def _on_tensor_cores(node: ir.Node) -> bool:
    if node.op_type not in WEIGHTED or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    filters = node.inputs[1] and node.inputs[1].shape
    return node.attributes.get_int("group", 1) == 1 or not filters or filters[1] != 1


def _truncated(op: Writer, value: ir.Value) -> ir.Value:
    size = op.Max(op.Abs(value), op.number(2.0**-100))
    exponent = op.Floor(op.Div(op.Log(size), op.number(math.log(2))))
    step = op.Pow(op.number(2), op.Sub(exponent, op.number(_MANTISSA_BITS)))
    return op.Mul(op.Mul(op.Floor(op.Div(size, step)), step), op.Sign(value))
