"""Seeded shapes between the corners of a profile, where TensorRT may choose other kernels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from trtflow.artifacts import Profile, Shape, Tensor
from trtflow.graph.formulas import following

Shapes = dict[str, Shape]
# Two from below opt and two from above it, each an odd and an even number of steps from its corner.
_DRAWS = ((0, 0), (1, 1), (0, 1), (1, 0))


def shapes_between(
    profile: Profile, inputs: Sequence[Tensor], seed: Sequence[int]
) -> Iterator[tuple[Shapes, Shapes]]:
    """Pairs: any sizes, and tamer ones for a model that refuses those.

    In the tamer ones, a size is a multiple of what its corners share, and sizes whose ranges are
    equally wide move together.
    """
    seen = [profile.at(corner) for corner in ("min", "opt", "max")]
    for number, (side, parity) in enumerate(_DRAWS):
        free, tame = (
            _draw(profile, inputs, [*seed, number], side, parity, tame=tame)
            for tame in (False, True)
        )
        if free not in seen:
            seen.append(free)
            yield free, tame


def shapes_with_size(profile: Profile, inputs: Sequence[Tensor], size: int) -> Iterator[Shapes]:
    """The opt shapes, with one dimension after another at `size`, if that is not a corner's."""
    places = defaultdict(list)
    for tensor in (tensor for tensor in inputs if not tensor.is_shape_tensor):
        span = profile[tensor.name]
        for axis, (low, opt, high) in enumerate(zip(span.min, span.opt, span.max, strict=True)):
            if low < size < high and size != opt:
                places[tensor.dims[axis] or (low, opt, high)].append((tensor.name, axis))
    for together in places.values():
        shapes = profile.at("opt")
        for name, axis in together:
            shapes[name] = (*shapes[name][:axis], size, *shapes[name][axis + 1 :])
        if profile.holds(shapes := following(shapes, inputs, profile)):
            yield shapes


def _draw(
    profile: Profile,
    inputs: Sequence[Tensor],
    seed: list[int],
    side: int,
    parity: int,
    *,
    tame: bool,
) -> Shapes:
    random = np.random.default_rng(seed)
    offsets: dict[object, int] = {}
    shapes = {}
    for tensor in inputs:
        span = profile[tensor.name]
        names = (None,) * len(span.opt) if tensor.is_shape_tensor else tensor.dims
        sizes = []
        for name, low, opt, high in zip(names, span.min, span.opt, span.max, strict=True):
            # Sizes with no name may have to be equal, so those with one range stay together.
            key = (opt - low, high - opt, None if tame else name)
            if key not in offsets:
                step = (math.gcd(low, opt, high) or 1) if tame else 1
                offsets[key] = _inside(random, (low, opt, high), step, side, parity) - low
            sizes.append(low + offsets[key])
        shapes[tensor.name] = tuple(sizes)
    followed = following(shapes, inputs, profile)
    return followed if profile.holds(followed) else shapes


def _inside(
    random: np.random.Generator, bounds: tuple[int, int, int], step: int, side: int, parity: int
) -> int:
    sides = [range(bounds[i] + step, bounds[i + 1], step) for i in (side, 1 - side)]
    sizes = sides[0] or sides[1] or range(bounds[1], bounds[1] + 1)
    sizes = sizes[parity::2] or sizes
    return sizes[int(random.integers(len(sizes)))]
