"""Parts of a graph that low precision ruins, or that look as if it would, known by their form."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from trtflow.graph.nodes import SHAPE_ONLY, constant, floats, is_float, moves

_SUMS = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
_STATISTIC_STEPS = ("Add", "Sub", "Sqrt", "Pow", "Reciprocal", "Clip", "Max", "Cast", "Relu", "Abs")
_MOST_SPREADS = 8  # from zero, at which fp16 still has a value to 0.004 of its spread
_FIXED_POINT = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT32, ir.DataType.UINT64)


def normalizations(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Spelled-out normalizations, from the squares to the division by their root."""
    for node in nodes:
        if node.op_type in ("ReduceL2", "ReduceSumSquare"):
            yield node
            yield from _until_applied(node.outputs[0])
        elif _is_square(node):
            for path in _paths_to_sums(node):
                yield from _centring(node)
                yield from path
                yield from _until_applied(path[-1].outputs[0])


def _is_square(node: ir.Node) -> bool:
    if node.op_type == "Mul":
        return node.inputs[0] is node.inputs[1]
    return node.op_type == "Pow"  # the exponent is often a Cast or an Identity of the constant


def _paths_to_sums(node: ir.Node) -> Iterator[list[ir.Node]]:
    for user, index in node.outputs[0].uses():
        if user.op_type in _SUMS:
            yield [node, user]
        elif moves(user, index) or user.op_type == "Cast":
            yield from ([node, *path] for path in _paths_to_sums(user))


def _centring(square: ir.Node) -> Iterator[ir.Node]:
    """`x - mean(x)`: kept with the rest, so that the builder still sees one normalization."""
    source = _producer(square.inputs[0])
    if source and source.op_type == "Sub":
        mean = _producer(source.inputs[1])
        if mean and mean.op_type in _SUMS:
            yield from (source, mean)


def _producer(value: ir.Value | None) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return _producer(node.inputs[0]) if node and node.op_type == "Cast" else node


def _until_applied(statistic: ir.Value, steps: int = 10) -> list[ir.Node]:
    """The nodes that turn a statistic into a scale, and the one that applies it to the data."""
    found = []
    for user, index in statistic.uses():
        scales = user.op_type in ("Mul", "Div")
        if scales and all(constant(value) is None for value in user.inputs):
            found.append(user)
        elif steps and (scales or user.op_type in _STATISTIC_STEPS or moves(user, index)):
            rest = _until_applied(user.outputs[0], steps - 1)
            found += [user, *rest] if rest else []
    return found


def standardizations(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """`(x - mean) * scale` of an input that is far from zero for its spread, such as a year."""
    for node in (node for node in nodes if node.op_type == "Sub"):
        mean = constant(node.inputs[1])
        if mean is None or _producer(node.inputs[0]) is not None:
            continue
        for user in node.outputs[0].consumers():
            factor = constant(user.inputs[1]) if user.op_type in ("Mul", "Div") else None
            if factor is not None and factor.size in (1, mean.size) and factor.all():
                power = 1 if user.op_type == "Mul" else -1
                if np.abs(mean.ravel() * factor.ravel() ** power).max() > _MOST_SPREADS:
                    yield from (node, user)


def guarded_divisions(nodes: Sequence[ir.Node], smallest: float) -> Iterator[ir.Node]:
    """What follows `x + eps` or `max(x, eps)`, for an eps that would round to zero."""
    for node in nodes:
        guards = [array for value in floats(node.inputs) if (array := constant(value)) is not None]
        if node.op_type == "Clip":
            guards.append(np.array(node.attributes.get_float("min", 0.0)))
        tiny = any(array.size == 1 and 0 < abs(array.item()) < smallest for array in guards)
        if tiny and node.op_type in ("Add", "Max", "Clip"):
            yield node
            yield from _until_applied(node.outputs[0], steps=4)
            yield from (
                user for user in node.outputs[0].consumers() if user.op_type in ("Log", "Div")
            )


def index_arithmetic(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Float arithmetic on sizes, positions and counts: fp16 can't even tell 2048 from 2049."""
    derived: set[ir.Value] = set()
    constants: set[ir.Value] = set()
    for node in nodes:
        varying = [v for v in floats(node.inputs) if v.const_value is None and v not in constants]
        source = node.inputs[0] if node.inputs else None
        counts = node.op_type == "Cast" and source is not None and source.dtype in _FIXED_POINT
        weighs = node.op_type in ("Conv", "Gemm", "MatMul") and any(
            value.const_value is not None and value.const_value.size > 1024
            for value in floats(node.inputs)
        )
        if counts or node.op_type == "Range" or (varying and not weighs and derived >= {*varying}):
            derived.update(node.outputs)
            yield node
        elif not varying and floats(node.inputs) and not node.op_type.startswith("Gather"):
            constants.update(node.outputs)
    # Constants that were computed for it, such as a rotary embedding's frequencies.
    for node in reversed(nodes):
        if constants & {*node.outputs} and any(
            derived & {*user.outputs} for value in node.outputs for user in value.consumers()
        ):
            derived.update(node.outputs)
            yield node


def masked_scores(source: ir.Value) -> set[ir.Value] | None:
    """The values that carry a very negative constant to a Softmax; None if it goes elsewhere.

    Softmax gives exactly zero for any such constant, so a smaller one that fits does the same.
    """
    carriers, waiting = {source}, [source]
    while waiting:
        value = waiting.pop()
        if value.is_graph_output():
            return None
        for user, index in value.uses():
            if user.op_type in ("Softmax", *SHAPE_ONLY):
                continue
            selects = user.op_type == "Mul" and _is_indicator(user.inputs[1 - index])
            if not (moves(user, index) or selects or user.op_type in ("Add", "Cast", "Max")):
                return None
            if not all(map(is_float, user.outputs)):
                return None
            waiting += [output for output in user.outputs if output not in carriers]
            carriers.update(user.outputs)
    return carriers


def _is_indicator(value: ir.Value | None) -> bool:
    """Whether a value is a mask of zeros and ones, or one minus that."""
    if (array := constant(value)) is not None:
        return bool(np.isin(array, (0, 1)).all())
    node = value.producer() if value is not None else None
    if node is None:
        return value is not None and "mask" in str(value.name).lower()
    if node.op_type == "Cast" and node.inputs[0] is not None and not is_float(node.inputs[0]):
        return True
    if node.op_type in ("Sub", "Mul"):
        return all(map(_is_indicator, node.inputs))
    return (node.op_type == "Cast" or moves(node, 0)) and _is_indicator(node.inputs[0])
