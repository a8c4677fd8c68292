"""Which values an input may take, and which of them matter to the graph."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtflow.graph.dependence import COMPARISONS
from trtflow.graph.facts import Domain
from trtflow.graph.nodes import constant, moves

# Inputs whose values set the shape of an operator's output.
_SIZES = {("Reshape", 1), ("Resize", 3), ("Expand", 1), ("Tile", 1), ("ConstantOfShape", 0)}
_SIZES |= {("TopK", 1), ("Pad", 1), ("Slice", 1), ("Slice", 2), ("Range", 0), ("Range", 1)}
_KEYS = ("keys_int64s", "keys_floats", "cats_int64s")  # of the encoders in ai.onnx.ml
_BYTES = {ir.DataType.UINT8: (0, 256), ir.DataType.INT8: (-128, 128)}
_MOST_CHOICES = 1024


@dataclass(frozen=True)
class _Use:
    """A node reads (x + offset) // step of an input x. The offset may vary along an axis."""

    node: ir.Node
    index: int
    least_offset: int = 0
    most_offset: int = 0
    step: int = 1

    @property
    def other(self) -> np.ndarray | None:
        """The constant beside it, in a node of two inputs."""
        return constant(self.node.inputs[1 - self.index]) if len(self.node.inputs) == 2 else None


def domain_of(source: ir.Value) -> Domain:
    assert source.dtype is not None
    name, rank = str(source.name).lower(), len(source.shape or ())
    is_float = source.dtype.is_floating_point()
    if rank and source.dtype == ir.DataType.BOOL and re.search("pad(ding)?_mask", name):
        return Domain("padding")  # as PyTorch has it: true where there is no token
    if rank and "mask" in name and (rank <= 2 or not is_float):
        return Domain("mask")
    uses = list(_uses(source, is_float))
    places = {(use.node.op_type, use.index) for use in uses}
    tables = [(use, size) for use in uses if (size := _indexed_size(use)) is not None]
    if is_float and not tables:
        if places & {("Acos", 0), ("Asin", 0), ("Atanh", 0)}:
            return Domain("unit")
        positive = {("Log", 0), ("Sqrt", 0), ("Div", 1), ("Reciprocal", 0)}
        return Domain("positive" if places & positive else "any")
    if rank <= 1 and places & _SIZES and source.shape is not None and source.shape.is_static():
        return Domain("shape")
    if tables:
        low = max(0, *(-use.least_offset for use, _ in tables))
        high = max(min(size * use.step - use.most_offset for use, size in tables), low + 1)
        return Domain("integer", low, high, choices=_choices(uses, low, high))
    if re.search(r"len(s|gths?)?$", name) or places & {("LSTM", 4), ("GRU", 4), ("RNN", 4)}:
        return Domain("length")
    limits = np.iinfo(source.dtype.numpy()) if source.dtype.is_integer() else np.iinfo(np.uint8)
    if places & {("Div", 1), ("Mod", 1)}:
        return Domain("integer", 1, 8, choices=_choices(uses, 1, limits.max))
    low, high = _BYTES.get(source.dtype, (0, 2))
    moduli = [use.other for use in uses if use.node.op_type == "Mod" and use.other is not None]
    high = max([high, *(int(each.max(initial=0)) for each in moduli)])
    return Domain("integer", low, high, choices=_choices(uses, limits.min, limits.max))


def _uses(source: ir.Value, is_float: bool) -> Iterator[_Use]:
    """Follows the input through nodes that only move, shift or bound its values."""
    waiting, seen = [_Use(node, index) for node, index in source.uses()], {source}
    while waiting:
        yield (use := waiting.pop())
        if (after := _passed_on(use, is_float)) and use.node.outputs[0] not in seen:
            seen.update(use.node.outputs)
            readers = (each for output in use.node.outputs for each in output.uses())
            waiting += [replace(after, node=node, index=index) for node, index in readers]


def _passed_on(use: _Use, is_float: bool) -> _Use | None:
    operator, other = use.node.op_type, use.other
    if moves(use.node, use.index) or operator == "Cast":
        return use
    if not is_float and (operator in ("Min", "Max", "Abs") or (operator, use.index) == ("Clip", 0)):
        return use
    if other is None or other.dtype.kind not in "iu" or not other.size:
        return None
    least, most = int(other.min()) * use.step, int(other.max()) * use.step
    if operator == "Add" or (operator, use.index) == ("Sub", 0):
        if operator == "Sub":
            least, most = -most, -least
        return replace(
            use, least_offset=use.least_offset + least, most_offset=use.most_offset + most
        )
    return replace(use, step=least) if (operator, use.index) == ("Div", 0) and least > 0 else None


def _indexed_size(use: _Use) -> int | None:
    """How many entries there are to choose from, if the value is a choice among them."""
    node = use.node
    if (node.op_type, use.index) == ("OneHot", 0) and (
        depth := constant(node.inputs[1])
    ) is not None:
        return int(depth.item())
    if use.index != 1 or not node.op_type.startswith(("Gather", "Scatter")):
        return None
    shape = node.inputs[0].shape if node.inputs[0] is not None else None
    if shape is None:
        return 1
    axis = node.attributes.get_int("axis", 0)
    sizes = list(shape) if node.op_type.endswith("ND") else [shape[axis]]
    return min(size if isinstance(size, int) else 1 for size in sizes)


def _choices(uses: list[_Use], low: int, high: int) -> tuple[int, ...]:
    found = (
        number * use.step - use.least_offset
        for use in uses
        for number in _deciding(use)
        if use.least_offset == use.most_offset
    )
    return tuple(sorted({number for number in found if low <= number < high}))[:_MOST_CHOICES]


def _deciding(use: _Use) -> Iterator[int]:
    """The integers that the node tells from others: its keys, or those on both sides of a bound."""
    node = use.node
    if node.op_type in ("Equal", *COMPARISONS) and use.other is not None:
        numbers = np.unique(use.other).tolist() if use.other.dtype.kind in "iuf" else []
    else:
        numbers = [n for key in _KEYS if key in node.attributes for n in node.attributes[key].value]
    for number in filter(math.isfinite, numbers[:_MOST_CHOICES]):
        if node.op_type in COMPARISONS:
            is_equal_below = (node.op_type in ("Greater", "LessOrEqual")) == (use.index == 0)
            below = math.floor(number) if is_equal_below else math.ceil(number) - 1
            yield from (below, below + 1)
        elif number == int(number):
            yield int(number)
