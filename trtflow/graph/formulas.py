"""Dimensions whose name is a formula of others, such as "past_sequence_length + 1"."""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from trtflow.artifacts import CORNERS, Profile, Shape, Tensor

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
# As SymPy and PyTorch print them, in lower case.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "ceiling": math.ceil,
    "min": min,
    "max": max,
    "mod": operator.mod,
    "floordiv": operator.floordiv,
}


def formulas(inputs: Sequence[Tensor]) -> dict[str, list[str]]:
    """Each such dimension, with the names that it is computed from."""
    dims = dict.fromkeys(dim for tensor in inputs for dim in tensor.dims if dim)
    found = {}
    for dim in (dim for dim in dims if not dim.isidentifier()):
        try:
            names = list(dict.fromkeys(_names(ast.parse(dim.strip(), mode="eval").body)))
        except (SyntaxError, ValueError):
            continue
        # "batch-size" is just a name.
        if all(name in dims for name in names) or any(sign in dim for sign in ("+", "*", "//")):
            found[dim] = names
    return found


def _names(tree: ast.expr) -> list[str]:
    match tree:
        case ast.Name(name):
            return [name]
        case ast.Constant(int()):
            return []
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return [*_names(left), *_names(right)]
        case ast.Call(ast.Name(function), arguments, []) if function.lower() in _FUNCTIONS:
            return [name for each in arguments for name in _names(each)]
    raise ValueError("no formula")


def compute(formula: str, sizes: Mapping[str, int]) -> int | None:
    """None unless it comes to a size."""

    def value(tree: Any) -> Fraction:
        if isinstance(tree, ast.BinOp):
            return Fraction(_OPERATORS[type(tree.op)](value(tree.left), value(tree.right)))
        if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name):
            return Fraction(_FUNCTIONS[tree.func.id.lower()](*map(value, tree.args)))
        return Fraction(sizes[tree.id] if isinstance(tree, ast.Name) else tree.value)

    try:
        size = value(ast.parse(formula.strip(), mode="eval").body)
    except (SyntaxError, AttributeError, KeyError, TypeError, ZeroDivisionError):
        return None
    return int(size) if size.denominator == 1 and size >= 0 else None


def following(
    shapes: Mapping[str, Shape], inputs: Sequence[Tensor], profile: Profile
) -> dict[str, Shape]:
    """The shapes with each formula computed anew, if the profile's own corners obey it."""
    computed = {}
    corners = [sizes_by_name(profile.at(corner), inputs) for corner in CORNERS]
    for dim in formulas(inputs):
        size = compute(dim, sizes_by_name(shapes, inputs))
        if size is not None and all(compute(dim, each) == each.get(dim) for each in corners):
            computed[dim] = size
    return dict(shapes) | {
        tensor.name: tuple(
            computed.get(dim or "", size)
            for dim, size in zip(tensor.dims, shapes[tensor.name], strict=True)
        )
        for tensor in inputs
        if not tensor.is_shape_tensor
    }


def sizes_by_name(shapes: Mapping[str, Shape], inputs: Sequence[Tensor]) -> dict[str, int]:
    return {
        dim: size
        for tensor in inputs
        if not tensor.is_shape_tensor
        for dim, size in zip(tensor.dims, shapes[tensor.name], strict=True)
        if dim
    }
