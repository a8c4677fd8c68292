"""Keeping an elementwise node out of the kernel of the convolution that feeds it.

f(a, b) = Squeeze(f(Unsqueeze(a), Unsqueeze(b))), on a new first axis, which leaves broadcasting as it
was. TensorRT fuses no convolution across that change of rank, and runs the rest as one kernel.
"""

import re
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

_ELEMENTWISE = (
    "Add Sub Mul Div Pow Mod Min Max Sum Mean PRelu Where "
    "Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor"
)


def unfuse(model: ir.Model, kernels: Sequence[str]) -> int:
    """Take out of each kernel the nodes that read a tensor from outside it, and count them."""
    computed = _computed_from_inputs(model.graph)
    joins = [
        node
        for node in model.graph.all_nodes()
        if node.op_type in _ELEMENTWISE.split()
        and any(_reads_from_outside(node, kernel, computed) for kernel in kernels)
    ]
    for node in joins:
        _add_axis(node, model.opset_imports[""])
    NameFixPass()(model)
    return len(joins)


def _computed_from_inputs(graph: ir.Graph) -> set[ir.Value]:
    computed = set(graph.inputs)
    for node in graph.all_nodes():
        has_bodies = node.op_type in ("If", "Loop", "Scan")
        if has_bodies or node.graph is not graph or computed.intersection(node.inputs):
            computed.update(node.outputs)
    return computed


def _reads_from_outside(node: ir.Node, kernel: str, computed: Collection[ir.Value]) -> bool:
    """Nodes that join two values of their own kernel, as in x * sigmoid(x), read nothing early."""
    operands = [value for value in node.inputs if value is not None and value in computed]
    if not _is_in(node, kernel) or len(operands) < 2:
        return False
    return not all(_is_in(value.producer(), kernel) for value in operands)


def _is_in(node: ir.Node | None, kernel: str) -> bool:
    escaped = re.sub(r'(["\\])', r"\\\1", str(node and node.name))
    return node is not None and f"[ONNX Layer: {escaped}]" in kernel


def _add_axis(node: ir.Node, opset: int) -> None:
    graph = node.graph
    assert graph is not None

    def on_first_axis(operator: str, value: ir.Value | None, role: str) -> list[ir.Node]:
        name = f"{node.name}/{role}"
        if opset < 13:
            nodes = [ir.node(operator, [value], {"axes": [0]}, name=name)]
        else:
            axes = ir.node(
                "Constant", [], {"value": ir.tensor(np.array([0], np.int64))}, name=f"{name}/axes"
            )
            nodes = [axes, ir.node(operator, [value, axes.outputs[0]], name=name)]
        for each in nodes:
            each.outputs[0].name = each.name
        return nodes

    for index, value in enumerate(node.inputs):
        steps = on_first_axis("Unsqueeze", value, f"operand{index}")
        graph.insert_before(node, steps)
        node.replace_input_with(index, steps[-1].outputs[0])
    wide = node.outputs[0]
    steps = on_first_axis("Squeeze", None, "unfused")
    graph.insert_after(node, steps)
    result = steps[-1].outputs[0]
    wide.replace_all_uses_with(result, replace_graph_outputs=True)
    steps[-1].replace_input_with(0, wide)
    result.type, result.shape, wide.shape = wide.type, wide.shape, None
    result.name, wide.name = wide.name, result.name
