"""Finding where a graph tests a number that it computes from sizes, as in `batch * length > 512`.

Trying the lengths near each number that a graph names shows what a test of the length itself does.
Any other could turn at sizes that are never tried.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.dependence import COMPARISONS, Dependence
from trtflow.graph.nodes import constant
from trtflow.graph.session import Session


def first_computed_test(
    path: Path, by_length: Mapping[int, Mapping[str, np.ndarray]], scratch: Path
) -> str | None:
    """The first comparison of one number that changes between these calls, and is not their length."""
    model = io.load(path)
    graph, dependence = model.graph, Dependence(model.graph)
    tests = [
        node
        for node in graph
        if node.op_type in ("Equal", *COMPARISONS)
        and not any(dependence.sources(value) or _is_trivial(value) for value in node.inputs)
    ]
    if not tests:
        return None
    graph.outputs.clear()
    for node in tests:
        graph.insert_after(node, copies := [ir.node("Identity", [each]) for each in node.inputs])
        graph.outputs.extend(copy.outputs[0] for copy in copies)
    session = Session(io.save(model, scratch / "tests.onnx", external=True), optimize=False)
    operands = list(zip(*(session(inputs).values() for inputs in by_length.values()), strict=True))
    for node, *sides in zip(tests, operands[::2], operands[1::2], strict=True):
        if all(array.size == 1 for side in sides for array in side):
            for values in ([array.item() for array in side] for side in sides):
                if len(set(values)) > 1 and values != list(by_length):
                    return f'{node.op_type} "{node.name}"'
    return None


def _is_trivial(value: ir.Value | None) -> bool:
    """Exporters compare sizes with -1, 0 and 1, to expand and squeeze."""
    return (array := constant(value)) is not None and bool((array <= 1).all())
