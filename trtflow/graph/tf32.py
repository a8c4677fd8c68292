"""Making a CPU's fp32 products as inexact as a GPU's can be.

TF32 keeps 10 bits of a mantissa, as fp16 does. But a kernel may drop the other bits where fp16 rounds
them, so every operand shrinks a little. Such errors add up through a model, where roundings cancel.
"""

import math

import numpy as np
import onnx_ir as ir

from trtflow.graph.facts import WEIGHTED

_MANTISSA_BITS = 10


def truncate_products(model: ir.Model) -> None:
    """But for depthwise convolutions, which don't run on tensor cores."""
    for node in [node for node in model.graph if _on_tensor_cores(node)]:
        for index, value in enumerate(node.inputs[:2]):
            assert value is not None
            node.replace_input_with(index, _truncated(value, node, f"{node.name}/tf32_{index}"))


def _on_tensor_cores(node: ir.Node) -> bool:
    if node.op_type not in WEIGHTED or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    filters = node.inputs[1] and node.inputs[1].shape
    return node.attributes.get_int("group", 1) == 1 or not filters or filters[1] != 1


def _truncated(value: ir.Value, reader: ir.Node, name: str) -> ir.Value:
    nodes: list[ir.Node] = []

    def add(operator: str, *operands: ir.Value, **attributes: ir.TensorProtocol) -> ir.Value:
        nodes.append(ir.node(operator, operands, attributes, name=f"{name}/{len(nodes)}"))
        nodes[-1].outputs[0].name = nodes[-1].name
        return nodes[-1].outputs[0]

    def number(number: float) -> ir.Value:
        return add("Constant", value=ir.tensor(np.array(number, np.float32)))

    size = add("Max", add("Abs", value), number(2.0**-100))
    exponent = add("Floor", add("Div", add("Log", size), number(math.log(2))))
    step = add("Pow", number(2), add("Sub", exponent, number(_MANTISSA_BITS)))
    kept = add("Mul", add("Mul", add("Floor", add("Div", size, step)), step), add("Sign", value))
    assert reader.graph is not None
    reader.graph.insert_before(reader, nodes)
    return kept
