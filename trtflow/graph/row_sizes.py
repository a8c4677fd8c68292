"""Finding where a graph sums, picks or compares across rows, by the sizes of its tensors.

Rows that stay apart each have their own share of every tensor that the inputs' values go into. Such
a tensor grows in step with the batch. One that does not holds something of several rows, even if no
sample makes that show in an output.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.dependence import Dependence
from trtflow.graph.session import Session


def first_across_rows(
    path: Path, few: Mapping[str, np.ndarray], more: Mapping[str, np.ndarray], scratch: Path
) -> str | None:
    """The first node whose result does not grow in step between these two batches."""
    model = io.load(path)
    graph, nodes = model.graph, []
    dependence = Dependence(graph)
    graph.outputs.clear()
    for node in list(graph):
        is_tensor = "Sequence" not in node.op_type and "Optional" not in node.op_type
        for value in node.outputs:
            if is_tensor and value.uses() and dependence.sources(value):
                graph.insert_after(node, tap := ir.node("Size", [value]))
                graph.outputs.append(tap.outputs[0])
                nodes.append(f'{node.op_type} "{node.name}"')
    if not nodes:
        return None
    session = Session(io.save(model, scratch / "sizes.onnx", external=True), optimize=False)
    rows = [len(next(iter(inputs.values()))) for inputs in (few, more)]
    for name, small, large in zip(
        nodes, session(few).values(), session(more).values(), strict=True
    ):
        if small * rows[1] != large * rows[0]:
            return name
    return None
