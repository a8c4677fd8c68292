"""From `dims`, `shapes` and `profiles` as typed, to checked ranges for every input."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trtflow.artifacts import CORNERS, Profile, Profiles, Range, Shape, Tensor, spell, spell_shapes
from trtflow.config.settings import ProfileSettings, ShapeText
from trtflow.system.errors import TrtflowError, unknown

Bounds = tuple[int, int, int]
Suggest = Callable[[Tensor, int], Bounds | None]
_ITEM = re.compile(r"\s*(.+?)\s*:\s*(-?\d+(?:\s*[xX×]\s*-?\d+)*|scalar)\s*(?:,|$)")  # noqa: RUF001
_INT64 = 2**63


def parse_shapes(text: ShapeText) -> dict[str, Shape]:
    """trtexec's spelling: `name:1x3x224x224`, several joined by commas or in a list."""
    shapes: dict[str, Shape] = {}
    for part in [text] if isinstance(text, str) else text or []:
        position = 0
        while part[position:].strip():
            match = _ITEM.match(part, position)
            if not match:
                raise TrtflowError(
                    f'cannot read the shape "{part[position:]}". Write it as NAME:1x3x224x224'
                )
            name = match[1][1:-1] if re.fullmatch(r"'.+'|\".+\"", match[1]) else match[1]
            if name in shapes:
                raise TrtflowError(f'"{name}" is given two shapes in "{part}".')
            shapes[name] = tuple(int(size) for size in re.findall(r"-?\d+", match[2]))
            position = match.end()
    return shapes


def resolve(
    common: ProfileSettings,
    inputs: Sequence[Tensor],
    several: Sequence[ProfileSettings] = (),
    suggest: Suggest = lambda *_: None,
    choose: Suggest = lambda *_: None,
) -> Profiles:
    """`common`, the top-level `dims` and `shapes`, holds for each of `several` that sets none.

    For a dimension that is left open, `choose` may give the range; else the error has `suggest`'s.
    """
    profiles = []
    for index, asked in enumerate(several or [ProfileSettings()]):
        try:
            profiles.append(_profile(asked, common, inputs, suggest, choose))
        except TrtflowError as error:
            where = f"in profiles.{index}, " if several else ""
            raise TrtflowError(f"{where}{error}") from None
    return Profiles(tuple(profiles))


def _profile(
    asked: ProfileSettings,
    common: ProfileSettings,
    inputs: Sequence[Tensor],
    suggest: Suggest,
    choose: Suggest,
) -> Profile:
    names = {dim for tensor in inputs for dim in tensor.dims if dim}
    named: dict[str, tuple[Bounds, str]] = {}
    for name, value in (common.dims | asked.dims).items():
        if name not in names:
            shapes = "".join(f"\n  input {tensor.name}: {tensor.spelled}" for tensor in inputs)
            raise TrtflowError(unknown("dimension", name, sorted(names)) + shapes)
        named[name] = (_bounds(name, value), f"dims.{name}")
    given = _given_ranges(common, inputs) | _given_ranges(asked, inputs)
    for tensor in inputs:
        if tensor.name in given and not tensor.is_shape_tensor:
            shape = given[tensor.name]
            for dim, *sizes in zip(tensor.dims, shape.min, shape.opt, shape.max, strict=True):
                here = ((sizes[0], sizes[1], sizes[2]), f'the shape of "{tensor.name}"')
                if dim and (there := named.setdefault(dim, here))[0] != here[0]:
                    raise TrtflowError(
                        f'dimension "{dim}" can\'t be both {spell_bounds(there[0])}, from {there[1]}, '
                        f"and {spell_bounds(here[0])}, from {here[1]}."
                    )
    sizes_of = {name: bounds for name, (bounds, _) in named.items()}
    for tensor in inputs:
        for axis, dim in enumerate(tensor.dims):
            if dim and dim not in sizes_of and (bounds := choose(tensor, axis)):
                sizes_of[dim] = bounds
    _require_all([tensor for tensor in inputs if tensor.name not in given], sizes_of, suggest)
    ranges = [given.get(tensor.name) or _from_dims(tensor, sizes_of) for tensor in inputs]
    for each in ranges:
        if not each.is_shape_tensor and math.prod(each.max) >= _INT64:
            raise TrtflowError(f'"{each.name}" at {spell(each.max)} has over 2^63 elements.')
    return Profile(tuple(ranges), asked.extra_memory_target)


def _bounds(name: str, value: Any) -> Bounds:
    sizes = list(value) if isinstance(value, list | tuple) else [value] * 3
    sizes = [int(s) if isinstance(s, str) and s.isdecimal() else s for s in sizes]
    usage = f"Give one size, or min, opt and max:  +dims.{name}=8  or  +dims.{name}=[1,8,32]"
    if len(sizes) != 3:
        lacks = ": opt is missing" if len(sizes) == 2 else ""
        raise TrtflowError(f"dims.{name}={value} has {len(sizes)} bounds{lacks}.\n  {usage}")
    if any(type(size) is not int for size in sizes):
        raise TrtflowError(f"dims.{name}={value} is not made of whole numbers.\n  {usage}")
    _check_order(f"dims.{name}", sizes, lowest=0)
    return sizes[0], sizes[1], sizes[2]


def _check_order(what: str, sizes: Sequence[int], lowest: int) -> None:
    for corner, size in zip(CORNERS, sizes, strict=True):
        if not lowest <= size < _INT64:
            problem = "is negative" if lowest == 0 and size < 0 else "does not fit in 64 bits"
            raise TrtflowError(f"{what}: {corner} {size} {problem}.")
    for low, high in ((0, 1), (1, 2)):
        if sizes[low] > sizes[high]:
            raise TrtflowError(
                f"{what}: {CORNERS[low]} {sizes[low]} is greater than "
                f"{CORNERS[high]} {sizes[high]}. They must be in the order min, opt, max."
            )


def _given_ranges(asked: ProfileSettings, inputs: Sequence[Tensor]) -> dict[str, Range]:
    by_name = {tensor.name: tensor for tensor in inputs}
    parsed = {corner: parse_shapes(getattr(asked.shapes, corner)) for corner in CORNERS}
    ranges = {}
    for name in dict.fromkeys(name for shapes in parsed.values() for name in shapes):
        if name not in by_name:
            raise TrtflowError(f"shapes: {unknown('input', name, by_name)}")
        absent = [corner for corner in CORNERS if name not in parsed[corner]]
        if absent and absent != ["min", "max"]:
            raise TrtflowError(
                f'"{name}" is missing from shapes.{absent[0]}. Give opt alone, or all three.'
            )
        low, opt, high = (parsed[corner].get(name, parsed["opt"][name]) for corner in CORNERS)
        tensor = by_name[name]
        ranges[name] = Range(name, low, opt, high, tensor.is_shape_tensor)
        _check_range(tensor, ranges[name])
    return ranges


def _check_range(tensor: Tensor, given: Range) -> None:
    is_values = tensor.is_shape_tensor
    count, unit = (math.prod(tensor.shape), "values") if is_values else (len(tensor.shape), "axes")
    for shape in (given.min, given.opt, given.max):
        if len(shape) != count:
            raise TrtflowError(
                f'"{tensor.name}" {tensor.spelled} has {count} {unit}, '
                f"but {spell(shape)} has {len(shape)}."
            )
    for axis, sizes in enumerate(zip(given.min, given.opt, given.max, strict=True)):
        what = f'{"value" if is_values else "axis"} {axis} of "{tensor.name}"'
        _check_order(what, sizes, lowest=-_INT64 if is_values else 0)
        if is_values and tensor.dtype == "int32" and not -(2**31) <= sizes[0] <= sizes[2] < 2**31:
            raise TrtflowError(f"{what} does not fit its type, int32.")
        if not is_values and tensor.shape[axis] >= 0 and set(sizes) != {tensor.shape[axis]}:
            raise TrtflowError(
                f"{what} is fixed at {tensor.shape[axis]} in the model, not {spell_bounds(sizes)}."
            )


def _require_all(inputs: Sequence[Tensor], known: Mapping[str, Bounds], suggest: Suggest) -> None:
    """Name every size that is still open, with one line that sets them all."""
    problems, dims, whole = [], {}, []
    for tensor in inputs:
        if tensor.is_shape_tensor:
            problems.append(f'input "{tensor.name}" is a shape tensor whose values have no range.')
            whole.append(f"{tensor.name}:{spell((1,) * math.prod(tensor.shape))}")
            continue
        example = [size if size >= 0 else 1 for size in tensor.shape]
        by_shape = False
        for axis, (size, dim) in enumerate(zip(tensor.shape, tensor.dims, strict=True)):
            if size >= 0 or dim in dims:
                continue
            if dim and dim in known:
                example[axis] = known[dim][1]
                continue
            label = f'"{dim}"' if dim else f"at axis {axis}"
            problems.append(f'input "{tensor.name}" has a dynamic dimension {label} with no range.')
            bounds = suggest(tensor, axis)
            example[axis] = bounds[1] if bounds else 1
            if dim and re.fullmatch(r"[A-Za-z_]\w*", dim, re.ASCII):
                dims[dim] = bounds
            else:
                by_shape = True
        if by_shape:
            whole.append(f"{tensor.name}:{spell(tuple(example))}")
    if dims:
        one = " ".join(f"+dims.{dim}={bounds[1] if bounds else 8}" for dim, bounds in dims.items())
        three = " ".join(
            f"'+dims.{dim}={spell_bounds(b or (1, 8, 32))}'" for dim, b in dims.items()
        )
        problems.append(f"Give one size, or min, opt and max:  {one}  or  {three}")
    if whole:
        problems.append(
            f"Set your sizes in:  'shapes.opt={','.join(whole)}'  "
            "and for a range, shapes.min and shapes.max too"
        )
    if problems:
        raise TrtflowError("\n  ".join(problems))


def _from_dims(tensor: Tensor, known: Mapping[str, Bounds]) -> Range:
    axes = [
        (size, size, size) if size >= 0 else known[str(dim)]
        for size, dim in zip(tensor.shape, tensor.dims, strict=True)
    ]
    low, opt, high = (tuple(axis[corner] for axis in axes) for corner in range(3))
    return Range(tensor.name, low, opt, high)


def spell_bounds(bounds: Sequence[int]) -> str:
    return str(bounds[0]) if len(set(bounds)) == 1 else f"[{','.join(map(str, bounds))}]"


def shapes_within(profiles: Profiles, texts: Sequence[str]) -> list[dict[str, Shape]]:
    """For `benchmark.shapes`. An input that a text leaves out has its first opt shape."""
    usual = profiles[0].at("opt")
    every = [usual | parse_shapes(text) for text in texts]
    for shapes in every:
        for name in shapes.keys() - usual.keys():
            raise TrtflowError(f"benchmark.shapes: {unknown('input', name, usual)}")
        if not profiles.holds(shapes):
            raise TrtflowError(
                f"benchmark.shapes: no profile holds {spell_shapes(shapes)}.{profiles.listing}"
            )
    return every


def spell_profile(profile: Profile) -> dict[str, Any]:
    """As an item of the setting `profiles`."""
    corners = ("opt",) if profile.is_one_shape else CORNERS
    shapes = {corner: spell_shapes(profile.at(corner)) for corner in corners}
    return {"shapes": shapes, "extra_memory_target": profile.extra_memory_target}


def shared_range(one: Profiles, other: Profiles) -> Profiles:
    """The shapes that both take, with opt as near to `one`'s as it can be."""
    shared = []
    for first, second in itertools.product(one, other):
        spans = {span.name: span for span in second.ranges}
        ranges = [_overlap(span, spans.get(span.name)) for span in first.ranges]
        if all(ranges):
            shared.append(Profile(tuple(filter(None, ranges))))
    if not shared:
        raise TrtflowError(
            f"the two engines take no shape in common. One has{one.listing}\nand the other{other.listing}"
        )
    return Profiles(tuple(dict.fromkeys(shared)))


def _overlap(one: Range, other: Range | None) -> Range | None:
    if other is None or len(one.min) != len(other.min):
        return None
    low, high = tuple(map(max, one.min, other.min)), tuple(map(min, one.max, other.max))
    opt = tuple(map(min, map(max, one.opt, low), high))
    both = Range(one.name, low, opt, high, one.is_shape_tensor)
    return both if both.holds(opt) else None
