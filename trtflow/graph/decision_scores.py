"""A model that also gives the scores behind its decisions.

A label or a saturated probability hides most changes in its scores, and then shows a few.
"""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.dependence import Dependence
from trtflow.graph.nodes import moves
from trtflow.graph.shapes import infer_types

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_SATURATING = ("Softmax", "Sigmoid")


def with_scores(path: Path, scratch: Path) -> Path:
    """The same file, if it has none."""
    model = io.load(path)
    infer_types(model)
    graph, dependence = model.graph, Dependence(model.graph)
    nodes = [*dependence.decisions(), *_last_saturating(graph)]
    scores: list[ir.Value] = [
        value
        for node in nodes
        for value in node.inputs[:2]
        if value is not None and value.dtype in _FLOATS and dependence.sources(value)
        if value.producer() and not value.is_graph_output()
    ]
    if not scores:
        return path
    graph.outputs.extend(dict.fromkeys(scores))
    return io.save(model, scratch / "scores.onnx", external=True)


def _last_saturating(graph: ir.Graph) -> Iterator[ir.Node]:
    """Those whose results reach an output as they are."""
    shown: set[ir.Value | None] = set(graph.outputs)
    for node in (node for node in reversed(graph) if not shown.isdisjoint(node.outputs)):
        if node.op_type in _SATURATING:
            yield node
        inputs = enumerate(node.inputs)
        shown.update(value for at, value in inputs if node.op_type == "Cast" or moves(node, at))
