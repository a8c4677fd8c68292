"""Finding where a graph tests a number that it computes from sizes, as in `batch * length > 512`.

Trying the lengths near each number that a graph names shows what a test of the length itself does.
Any other could turn at sizes that are never tried.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.dependence import COMPARISONS, Dependence
from trtflow.graph.nodes import SHAPE_ONLY
from trtflow.graph.session import Session

_INDEXED = ("Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape")


def first_computed_test(
    path: Path, by_length: Mapping[int, Mapping[str, np.ndarray]], scratch: Path
) -> str | None:
    """The first comparison of two numbers that come from one that varies, and is not the length.

    Exporters compare sizes with -1, 0 and 1, to expand and squeeze. That alone does not count.
    """
    model = io.load(path)
    graph, dependence = model.graph, Dependence(model.graph)
    tests = {
        node: _made_from(node)
        for node in graph
        if node.op_type in ("Equal", *COMPARISONS) and not any(map(dependence.sources, node.inputs))
    }
    if not tests:
        return None
    graph.outputs.clear()
    tapped = list(dict.fromkeys(itertools.chain.from_iterable(tests.values())))
    for value in tapped:
        cast = ir.node("Cast", [value], {"to": ir.DataType.FLOAT})
        taps = [ir.node("Size", [value]), ir.node("ReduceMax", cast.outputs, {"keepdims": 0})]
        graph.extend([cast, *taps])
        graph.outputs.extend(tap.outputs[0] for tap in taps)
    session = Session(io.save(model, scratch / "tests.onnx", external=True), optimize=False)
    found = np.array([list(session(inputs).values()) for inputs in by_length.values()]).T
    numbers = {
        value: each.tolist()
        for value, sizes, each in zip(tapped, found[::2], found[1::2], strict=True)
        if (sizes == 1).all()
    }
    for node, values in tests.items():
        if all(value in numbers for value in node.inputs):
            own = [numbers[value] for value in values if value in numbers]
            varying = [each for each in own if len(set(each)) > 1]
            is_large = any(abs(each[0]) > 1 for each in own if each not in varying)
            both_vary = all(numbers[value] in varying for value in node.inputs if value)
            if (is_large or both_vary) and any(each != list(by_length) for each in varying):
                return f'{node.op_type} "{node.name}"'
    return None


def _made_from(test: ir.Node) -> list[ir.Value]:
    """The values that go into it, back to the sizes. An index into a shape is not one of them."""
    found, waiting = dict[ir.Value, None](), list(test.inputs)
    while waiting:
        if (value := waiting.pop()) is None or value in found:
            continue
        found[value] = None
        if (
            (node := value.producer())
            and node.op_type not in SHAPE_ONLY
            and "Sequence" not in node.op_type
        ):
            waiting += node.inputs[:1] if node.op_type in (*_INDEXED, "CastLike") else node.inputs
    return list(found)
