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
from trtflow.graph.session import Session

_ALONG_AN_AXIS = ("CumSum", "TopK", "Softmax", "LogSoftmax", "Hardmax")


def first_across_rows(
    path: Path, few: Mapping[str, np.ndarray], more: Mapping[str, np.ndarray], scratch: Path
) -> str | None:
    """The first node whose result does not grow in step between these two batches."""
    model = io.load(path)
    graph = model.graph
    nodes: list[tuple[str, bool]] = []  # with whether the size that is tapped must grow
    dependence = Dependence(graph)
    graph.outputs.clear()
    for node in list(graph):
        is_tensor = "Sequence" not in node.op_type and "Optional" not in node.op_type
        taps = [
            [ir.node("Size", [value])]
            for value in node.outputs
            if is_tensor and value.uses() and dependence.sources(value)
        ]
        if node.op_type in _ALONG_AN_AXIS and dependence.sources(node.inputs[0]):
            taps.append(_length_of_axis(node))
        for steps in taps:
            graph.insert_after(node, steps)
            graph.outputs.append(steps[-1].outputs[0])
            nodes.append((f'{node.op_type} "{node.name}"', steps[-1].op_type == "Size"))
    if not nodes:
        return None
    session = Session(io.save(model, scratch / "sizes.onnx", external=True), optimize=False)
    rows = [len(next(iter(inputs.values()))) for inputs in (few, more)]
    for (name, grows), small, large in zip(
        nodes, session(few).values(), session(more).values(), strict=True
    ):
        is_right = small * rows[1] == large * rows[0] if grows else small == large
        if not is_right:
            return name
    return None


def _length_of_axis(node: ir.Node) -> list[ir.Node]:
    """The nodes that compute it."""
    steps = [shape := ir.node("Shape", node.inputs[:1])]
    if node.op_type == "CumSum":
        axis = node.inputs[1]
    else:
        number = ir.tensor(np.array(node.attributes.get_int("axis", -1), np.int64))
        steps.append(ir.node("Constant", [], {"value": number}))
        axis = steps[-1].outputs[0]
    return [*steps, ir.node("Gather", [shape.outputs[0], axis])]
