"""From `dims`, `shapes` and `profiles` as typed, to checked ranges for every input."""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trtflow.artifacts import CORNERS, Profile, Profiles, Range, Shape, Tensor, spell, spell_shapes
from trtflow.config.settings import ProfileSettings, ShapeText
from trtflow.graph.formulas import compute, formulas
from trtflow.system.errors import TrtflowError, unknown

Bounds = tuple[int, int, int]
Suggest = Callable[[Tensor, int], Bounds | None]
_ITEM = re.compile(r"\s*(.+?)\s*:\s*(-?\d+(?:\s*[xX×]\s*-?\d+)*|scalar)\s*(?:,|$)")  # noqa: RUF001
_INT64 = 2**63
_EXAMPLE, _SIDE = (1, 8, 32), 224  # a range to suggest, and the side of an image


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
    names = names.union(*formulas(inputs).values())
    named: dict[str, tuple[Bounds, str]] = {}
    for name, value in (common.dims | asked.dims).items():
        if name not in names:
            shapes = "".join(f"\n  input {tensor.name}: {tensor.spelled}" for tensor in inputs)
            if all(-1 not in tensor.shape for tensor in inputs):
                shapes += "\n  Every size is fixed. Leave out `dims`, or export the model with dynamic shapes."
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
                        f'dimension "{dim}" can\'t be both {_spell(there[0])}, from {there[1]}, '
                        f"and {_spell(here[0])}, from {here[1]}."
                        " Sizes of one name are equal; if these need not be, export them under two names."
                    )
    sizes_of = _with_formulas({name: bounds for name, (bounds, _) in named.items()}, inputs)
    for tensor in inputs:
        for axis, dim in enumerate(tensor.dims):
            if dim and dim not in sizes_of and (bounds := choose(tensor, axis)):
                sizes_of[dim] = bounds
    lacking = [tensor for tensor in inputs if tensor.name not in given]
    if problems := list(_open_sizes(lacking, sizes_of)):
        advice = _advice(lacking, inputs, sizes_of, common, suggest)
        raise TrtflowError("\n  ".join([*problems, advice]))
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
                f"{what} is fixed at {tensor.shape[axis]} in the model, not {_spell(sizes)}."
            )


def _with_formulas(known: Mapping[str, Bounds], inputs: Sequence[Tensor]) -> dict[str, Bounds]:
    """A size that the user gave comes first, since exporters write formulas that don't always hold."""
    sizes = dict(known)
    for dim, names in formulas(inputs).items():
        if dim in known or not known.keys() >= set(names):
            continue
        low, opt, high = (compute(dim, {n: known[n][i] for n in names}) for i in range(3))
        if low is None or opt is None or high is None or not low <= opt <= high:
            given = " and ".join(f"{name} {_spell(known[name])}" for name in names)
            raise TrtflowError(
                f'dimension "{dim}" does not come to whole sizes in rising order for {given}.\n'
                "  Give other sizes, or give that input's own in `shapes`."
            )
        sizes[dim] = low, opt, high
    return sizes


def _open_sizes(lacking: Sequence[Tensor], known: Mapping[str, Bounds]) -> Iterator[str]:
    told = set(known)
    for tensor in lacking:
        if tensor.is_shape_tensor:
            yield f'input "{tensor.name}" is a shape tensor whose values have no range.'
            continue
        for axis, (size, dim) in enumerate(zip(tensor.shape, tensor.dims, strict=True)):
            if size < 0 and dim not in told:
                label = f'"{dim}"' if dim else f"at axis {axis}"
                yield f'input "{tensor.name}" has a dynamic dimension {label} with no range.'
                told |= {dim} if dim else set()


def _advice(
    lacking: Sequence[Tensor],
    inputs: Sequence[Tensor],
    known: Mapping[str, Bounds],
    common: ProfileSettings,
    suggest: Suggest,
) -> str:
    """One line that sets every open size, and agrees with those that are set."""
    computed = formulas(inputs)
    dims: dict[str, Bounds] = {}
    for tensor in (tensor for tensor in lacking if not tensor.is_shape_tensor):
        for axis, dim in enumerate(tensor.dims):
            if dim and dim not in known and _is_key(dim):
                dims[dim] = suggest(tensor, axis) or _EXAMPLE
    for dim in (dim for tensor in lacking for dim in tensor.dims if dim and dim not in known):
        dims |= {name: _EXAMPLE for name in computed.get(dim, ()) if name not in {*known, *dims}}
    sizes = _with_formulas(
        {**known, **{dim: (b[1], b[1], b[1]) for dim, b in dims.items()}}, inputs
    )
    one = [dims_override(dim, sizes[dim]) for dim in dims]
    by_shape = [tensor for tensor in lacking if any(_open_sizes([tensor], sizes))]
    if not by_shape:
        three = (dims_override(dim, bounds) for dim, bounds in dims.items())
        return f"Give one size, or min, opt and max:  {' '.join(one)}  or  {' '.join(three)}"
    ranges = list(_given_ranges(common, inputs).values())
    ranges += [_example(tensor, inputs, sizes, suggest) for tensor in by_shape]
    words = shapes_overrides(ranges, common)
    more = "  and for a range, shapes.min and shapes.max too" if len(words) == 1 else ""
    return f"Set your sizes in:  {' '.join([*one, *words])}{more}"


def _is_key(dim: str) -> bool:
    """Whether `+dims.NAME` can spell it."""
    return dim.isidentifier() and dim.isascii()


def _example(
    tensor: Tensor, inputs: Sequence[Tensor], sizes: dict[str, Bounds], suggest: Suggest
) -> Range:
    """Its named sizes are added to `sizes`, so that the next input's agree."""
    if tensor.is_shape_tensor:
        ones = (1,) * math.prod(tensor.shape)
        return Range(tensor.name, ones, ones, ones)
    batches = (sizes[dim] for each in inputs for dim in each.dims[:1] if dim and dim in sizes)
    axes = []
    for axis, (size, dim) in enumerate(zip(tensor.shape, tensor.dims, strict=True)):
        bounds = (size, size, size)
        if size < 0:
            suggested = suggest(tensor, axis)
            size = suggested[1] if suggested else _SIDE if axis and len(tensor.shape) > 3 else 1
            bounds = (size, size, size) if axis else next(batches, (size, size, size))
        axes.append(sizes.setdefault(dim, bounds) if dim else bounds)
    return _range(tensor.name, axes)


def dims_override(dim: str, bounds: Sequence[int]) -> str:
    return shlex.quote(f"+dims.{dim}={_spell(bounds)}")


def shapes_overrides(ranges: Sequence[Range], given: ProfileSettings) -> list[str]:
    """Opt alone, if that says it all and would leave no min or max of `given` behind."""
    is_fixed = all(each.min == each.max for each in ranges) and not given.shapes.min
    words = (
        f"shapes.{corner}={spell_shapes({each.name: getattr(each, corner) for each in ranges})}"
        for corner in (("opt",) if is_fixed else CORNERS)
    )
    return ["'" + word.replace("'", "'\"'\"'") + "'" for word in words] if ranges else []


def _from_dims(tensor: Tensor, known: Mapping[str, Bounds]) -> Range:
    axes = [
        (size, size, size) if size >= 0 else known[str(dim)]
        for size, dim in zip(tensor.shape, tensor.dims, strict=True)
    ]
    return _range(tensor.name, axes)


def _range(name: str, axes: Sequence[Bounds]) -> Range:
    low, opt, high = (tuple(axis[corner] for axis in axes) for corner in range(3))
    return Range(name, low, opt, high)


def _spell(bounds: Sequence[int]) -> str:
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
