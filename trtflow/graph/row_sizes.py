"""Finding where a graph sums, picks or compares across rows, by the sizes of its tensors.

Rows that stay apart each have their own share of every tensor that the inputs' values go into. Such
a tensor grows in step with the batch. One that does not holds something of several rows, even if no
sample makes that show in an output. So does a running sum, a ranking or a softmax along an axis that
grows with the batch.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.dependence import Dependence
from trtflow.graph.nodes import constant
from trtflow.graph.session import Session

_ALONG_AN_AXIS = ("CumSum", "TopK", "Softmax", "LogSoftmax", "Hardmax")


def first_across_rows(
    path: Path, few: Mapping[str, np.ndarray], more: Mapping[str, np.ndarray], scratch: Path
) -> str | None:
    """The first node whose result does not grow in step between these two batches."""
    model = io.load(path)
    graph = model.graph
    nodes: list[tuple[str, int | None]] = []
    dependence = Dependence(graph)
    graph.outputs.clear()

    def tap(node: ir.Node, operator: str, value: ir.Value, axis: int | None) -> None:
        graph.insert_after(node, sizes := ir.node(operator, [value]))
        graph.outputs.append(sizes.outputs[0])
        nodes.append((f'{node.op_type} "{node.name}"', axis))

    for node in list(graph):
        is_tensor = "Sequence" not in node.op_type and "Optional" not in node.op_type
        for value in node.outputs:
            if is_tensor and value.uses() and dependence.sources(value):
                tap(node, "Size", value, None)
        if node.op_type in _ALONG_AN_AXIS and dependence.sources(operand := node.inputs[0]):
            assert operand is not None
            tap(node, "Shape", operand, _axis_of(node))
    if not nodes:
        return None
    session = Session(io.save(model, scratch / "sizes.onnx", external=True), optimize=False)
    rows = [len(next(iter(inputs.values()))) for inputs in (few, more)]
    for (name, axis), small, large in zip(
        nodes, session(few).values(), session(more).values(), strict=True
    ):
        if small * rows[1] != large * rows[0] if axis is None else small[axis] != large[axis]:
            return name
    return None


def _axis_of(node: ir.Node) -> int:
    """A CumSum whose axis is computed is taken to run along the first."""
    if node.op_type != "CumSum":
        return node.attributes.get_int("axis", -1)
    axis = constant(node.inputs[1])
    return 0 if axis is None else int(axis.item())
