"""The few sizes that calls are padded up to, within the profiles that the user gave."""

import itertools
import math
from collections.abc import Mapping, Sequence

from trtflow.artifacts import Length, Profile, Profiles, Shape, Tensor, extent, resized
from trtflow.graph.facts import Domain
from trtflow.graph.formulas import formulas

# Larger calls fill the GPU alone, and testing them on the CPU would take long.
_MOST_ROWS, _MOST_TOKENS, MOST_VALUES = 256, 2**15, 2**26
_SHORTEST = 16  # shorter sentences take as long


def masked_length(
    inputs: Sequence[Tensor], domains: Mapping[str, Domain], profiles: Profiles
) -> Length | None:
    """The dimension of the first [batch, length] mask whose length varies, among the inputs."""

    def bounds(name: str, axis: int) -> list[tuple[int, ...]]:
        spans = (profile[name] for profile in profiles)
        return [(span.min[axis], span.opt[axis], span.max[axis]) for span in spans]

    # Padding one dimension of a formula would break it.
    tied = {each for dim, names in formulas(inputs).items() for each in (dim, *names)}
    for mask in inputs:
        if domains[mask.name].kind != "mask" or len(mask.shape) != 2 or mask.dims[1] in tied:
            continue
        ranges = bounds(mask.name, 1)
        if len(set(itertools.chain(*ranges))) > 1:
            axes = {
                tensor.name: tuple(
                    axis
                    for axis, dim in enumerate(tensor.dims)
                    if axis and dim in (mask.dims[1], None) and bounds(tensor.name, axis) == ranges
                )
                for tensor in inputs
            }
            return Length(mask.name, {name: found for name, found in axes.items() if found})
    return None


def choose_sizes(profiles: Profiles, length: Length | None, most: int) -> list[dict[str, Shape]]:
    """The shapes of one-shape profiles, and up to `most` more. Other dimensions stay at opt."""
    ranged = sum(not profile.is_one_shape for profile in profiles)
    sizes: list[dict[str, Shape]] = []
    for profile in (each for each in profiles if most or each.is_one_shape):
        for rows, tokens in _grid(profile, length, max(most // max(ranged, 1), 1)):
            shapes = resized(profile.at("opt"), length, rows, tokens)
            if shapes not in sizes and profile.holds(shapes) and _is_modest(shapes, rows, tokens):
                sizes.append(shapes)
    return sorted(sizes, key=lambda shapes: math.prod(extent(shapes, length)))


def _is_modest(shapes: Mapping[str, Shape], rows: int, tokens: int) -> bool:
    values = [math.prod(shape) for shape in shapes.values()]
    fits = rows <= _MOST_ROWS and rows * tokens <= _MOST_TOKENS
    return fits and min(values) > 0 and sum(values) <= MOST_VALUES


def _grid(profile: Profile, length: Length | None, most: int) -> list[tuple[int, int]]:
    """From the corners on, the gap that wastes most is halved while there is room."""
    low, opt, high = (extent(profile.at(corner), length) for corner in ("min", "opt", "max"))
    top = max(min(high[0], _MOST_ROWS), low[0], 1)
    ladders = [[top], [high[1]]]
    floors = (max(low[0], 1), max(low[1], _SHORTEST))

    def add(axis: int, size: int) -> bool:
        is_new = 0 < size < ladders[axis][-1] and size not in ladders[axis]
        if has_room := is_new and (len(ladders[axis]) + 1) * len(ladders[1 - axis]) <= most:
            ladders[axis] = sorted([*ladders[axis], size])
        return has_room

    for axis, size in ((0, floors[0]), (1, opt[1]), (0, opt[0])):
        add(axis, size)
    while True:
        gaps = [
            ((upper - lower) / ladder[-1], axis, half)
            for axis, ladder in enumerate(ladders)
            for lower, upper in itertools.pairwise([0, *ladder])
            if (half := -(-upper // 2)) > lower and floors[axis] <= half < upper
        ]
        if not any(add(axis, half) for _, axis, half in sorted(gaps, reverse=True)):
            return list(itertools.product(ladders[0], ladders[1]))
