"""Padding calls up to an engine's sizes, joining their rows, and cutting the outputs back."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtflow.artifacts import Batching, Length, Shape, extent, resized

Shapes = tuple[Shape, ...]
"""Each input's shape, in the engine's order; for a shape tensor, its values."""
Outputs = dict[str, Any]


def fill(target: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
    """Their rows one after another, and zeros everywhere else."""
    target[...] = 0
    start = 0
    for array in arrays:
        target[(slice(start, start + len(array)), *map(slice, array.shape[1:]))] = array
        start += len(array)


def copied(array: np.ndarray) -> np.ndarray:
    """NumPy lets go of Python's lock for even a small copy, and other threads then take a turn."""
    if array.size > 500 and array.nbytes <= 2**16:
        return np.ndarray(array.shape, array.dtype, bytearray(array.tobytes()))
    return array.copy()


def crop(outputs: Outputs, length: Length | None, start: int, rows: int, tokens: int) -> Outputs:
    """One call's part, as copies: a view would keep the other calls' rows within reach."""
    own = {}
    for name, array in outputs.items():
        part = array[start : start + rows]
        for axis in length.axes.get(name, ()) if length else ():
            part = part[(slice(None),) * axis + (slice(tokens),)]
        own[name] = copied(part)
    return own


class Size(NamedTuple):
    rows: int
    tokens: int
    shapes: Shapes


class Family:
    """The sizes that differ only in their rows and their length. Their calls can be merged."""

    def __init__(self, sizes: Sequence[Size], pads_rows: bool) -> None:
        self._sizes = sorted(sizes, key=lambda size: size.rows * size.tokens)
        self._pads_rows = pads_rows
        self.holding = functools.lru_cache(4096)(self._holding)
        self.most_rows = max(size.rows for size in sizes)

    def _holding(self, rows: int, tokens: int) -> list[Size]:
        """The smallest comes first."""
        return [
            size
            for size in self._sizes
            if size.tokens >= tokens
            and (size.rows >= rows if self._pads_rows else size.rows == rows)
        ]


class Fit(NamedTuple):
    """How a call fits the sizes. `size` is the one that it takes alone."""

    rows: int
    tokens: int
    family: Family
    size: Size


class Sizes:
    def __init__(self, batching: Batching, names: Sequence[str]) -> None:
        self._names, self.length = names, batching.length
        groups: dict[Shapes, list[Size]] = {}
        for named in batching.sizes:
            size = Size(*extent(named, self.length), self._ordered(named))
            groups.setdefault(self._rest(named), []).append(size)
        self._families = {key: Family(sizes, batching.rows) for key, sizes in groups.items()}
        self.shapes = [self._ordered(named) for named in batching.sizes]

    def _ordered(self, named: Mapping[str, Shape]) -> Shapes:
        return tuple(named[name] for name in self._names)

    def _rest(self, named: Mapping[str, Shape]) -> Shapes:
        return self._ordered(resized(named, self.length, 0, 0))

    def fit(self, shapes: Shapes) -> Fit | None:
        """For shapes that a profile holds."""
        named = dict(zip(self._names, shapes, strict=True))
        if not self._families or not (family := self._families.get(self._rest(named))):
            return None
        rows, tokens = extent(named, self.length)
        agree = resized(named, self.length, rows, tokens) == named
        sizes = family.holding(rows, tokens) if rows and tokens and agree else []
        return Fit(rows, tokens, family, sizes[0]) if sizes else None
