"""Values that say where: in an image, in a table, or on a circle.

Their error counts against one step or one turn, and not against their size. In fp16 a coordinate of a
256-pixel image is off by a sixteenth of a pixel, and a phase of 1,000 by a quarter of a radian.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from trtflow.graph.facts import Seen
from trtflow.graph.nodes import MOVED_INPUTS, floats, is_float

_COORDINATES = {"GridSample": 1, "RoiAlign": 1, "MaxRoiPool": 1}
_PERIODIC = ("Sin", "Cos", "Tan")
_PRODUCTS = ("MatMul", "Gemm", "Einsum", "Conv")
_ARITHMETIC = (
    "Add Sub Mul Div Neg Sum Abs Min Max Clip Mod Floor Ceil Round Reciprocal Pow Sqrt Exp Log "
    "Tanh Sigmoid Cast CumSum Resize AffineGrid"
)
_SMALL_PHASE = 8.0  # fp16 has such a phase to 0.002
_MOST_COORDINATES = 4  # that a product mixes, if it is an affine or projective map


def coordinates(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Nodes that sample at computed places, and the arithmetic that gives those places."""
    for node in nodes:
        if node.op_type in _COORDINATES:
            yield node
            yield from _computing(node.inputs[_COORDINATES[node.op_type]], products=0)
        elif node.op_type == "Cast" and floats(node.inputs) and _is_index(node.outputs[0]):
            yield from _computing(node.inputs[0], products=0)


def phases(nodes: Sequence[ir.Node], seen: Mapping[str, Seen]) -> Iterator[ir.Node]:
    """Sines of a phase that may be large, and its arithmetic; if it usually is, the last product too."""
    for node in (node for node in nodes if node.op_type in _PERIODIC):
        phase = node.inputs[0]
        record = seen.get(str(phase and phase.name), Seen(worst=math.inf))
        if record.worst > _SMALL_PHASE:
            yield node
            yield from _computing(phase, products=int(record.high > _SMALL_PHASE))


def _computing(position: ir.Value | None, products: int) -> list[ir.Node]:
    """Back through arithmetic, and through so many layers of the network."""
    found: dict[tuple[ir.Node, int], None] = {}
    waiting = [(position, products)]
    while waiting:
        value, left = waiting.pop()
        node = value.producer() if value is not None and is_float(value) else None
        if node is None:
            continue
        if node.op_type in _PRODUCTS:
            left -= not _maps_coordinates(node)
        elif not (node.op_type in _ARITHMETIC.split() or node.op_type in MOVED_INPUTS):
            continue
        if left >= 0 and (node, left) not in found:
            found[node, left] = None
            left += node.op_type == "AffineGrid"  # an error in its matrix moves every place
            waiting += [(each, left) for each in node.inputs]
    return [node for node, _ in found]


def _maps_coordinates(node: ir.Node) -> bool:
    first, second = (
        value.shape if value is not None else None for value in (*node.inputs, None)[:2]
    )
    inner = [first[-1] if first else None, second[-2] if second and len(second) > 1 else None]
    return node.op_type == "MatMul" and any(
        isinstance(size, int) and size <= _MOST_COORDINATES for size in inner
    )


def _is_index(start: ir.Value) -> bool:
    """Whether an integer chooses among a tensor's entries, perhaps after some arithmetic."""
    waiting, seen = [start], {start}
    while waiting:
        value = waiting.pop()
        if value.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
            continue
        for user, index in value.uses():
            if index == 1 and user.op_type.startswith(("Gather", "Scatter")):
                return True
            waiting += [output for output in user.outputs if output not in seen]
            seen.update(user.outputs)
    return False
