"""Seeded random inputs that are valid for the graph."""

import math
from collections.abc import Mapping, Sequence

import ml_dtypes  # noqa: F401  (teaches NumPy the names bfloat16 and float8_e4m3fn)
import numpy as np

from trtflow.artifacts import Shape, Tensor
from trtflow.graph.facts import Domain, Scale
from trtflow.samples.records import Arrays

VALIDATION, RANGES, HOLDOUT = 0, 1, 2  # separate streams: no engine is judged on what shaped it
_MOST_TURNS = 8


def generate(
    inputs: Sequence[Tensor],
    domains: Mapping[str, Domain],
    shapes: Mapping[str, Shape],
    seed: Sequence[int],
    *,
    draw: int = 0,
    scale: Scale = "normal",
) -> Arrays:
    """The same arrays for the same shapes, seed and draw. Odd draws flip the flags."""
    entropy = [*seed, draw, *(abs(size) for tensor in inputs for size in shapes[tensor.name])]
    random = np.random.default_rng(entropy)
    arrays = {}
    for tensor in inputs:
        shape, dtype = shapes[tensor.name], np.dtype(tensor.dtype)
        if tensor.is_shape_tensor:
            values = np.reshape(shape, tensor.shape)
        else:
            values = _values(random, domains[tensor.name], shape, dtype, draw, scale)
            if domains[tensor.name].kind == "length":
                values = np.full(shape, _sequence_length(inputs, shapes))
        arrays[tensor.name] = np.asarray(values, dtype)
    return arrays


def _values(
    random: np.random.Generator,
    domain: Domain,
    shape: Shape,
    dtype: np.dtype,
    draw: int,
    scale: Scale,
) -> np.ndarray:
    if domain.kind in ("mask", "padding"):
        # Padded at the end, never empty, and on even draws with one row that is full.
        lengths = random.integers(1, max(shape[-1], 1) + 1, (*shape[:-1], 1))
        lengths.reshape(-1)[: 1 - draw % 2] = shape[-1]
        return (np.arange(shape[-1]) < lengths) == (domain.kind == "mask")
    if dtype.kind == "b":
        return np.full(shape, draw % 2 == 0) if np.prod(shape) == 1 else random.random(shape) < 0.5
    if domain.kind in ("integer", "length", "shape"):
        high = min(domain.high, np.iinfo(dtype).max + 1) if dtype.kind in "iu" else domain.high
        return _with_choices(random, random.integers(domain.low, high, shape), domain, draw)
    if domain.kind == "unit":
        return random.uniform(-0.9, 0.9, shape)
    if scale in ("unit", "pixels"):
        values = random.random(shape, np.float32) * (255 if scale == "pixels" else 1)
    else:
        values = random.standard_normal(shape, np.float32) * (0.1 if scale == "small" else 1)
    return np.abs(values) + 0.1 if domain.kind == "positive" else values


def _with_choices(
    random: np.random.Generator, values: np.ndarray, domain: Domain, draw: int
) -> np.ndarray:
    """A single value takes each choice in turn, and then another. An array has them mixed in."""
    if not domain.choices:
        return values
    if np.size(values) == 1:
        others = (n for n in range(domain.low, domain.high) if n not in domain.choices)
        turn = draw % (len(domain.choices) + 1)
        if turn < len(domain.choices):
            return np.full_like(values, domain.choices[turn])
        return np.full_like(values, next(others, values)) if values in domain.choices else values
    share = 1 / 2 if domain.high - domain.low <= 2 else 1 / 8  # ids should stay mostly ids
    chosen = random.choice(domain.choices, values.shape)
    return np.where(random.random(values.shape) < share, chosen, values)


def turns(inputs: Sequence[Tensor], domains: Mapping[str, Domain]) -> int:
    """How many draws it takes for each single integer to have been each of its choices."""
    single = (t for t in inputs if math.prod(t.shape) == 1 and -1 not in t.shape)
    return min(1 + max((len(domains[t.name].choices) for t in single), default=0), _MOST_TURNS)


def _sequence_length(inputs: Sequence[Tensor], shapes: Mapping[str, Shape]) -> int:
    """A length that no sequence among the inputs is shorter than."""
    sizes = [
        size
        for tensor in inputs
        if not tensor.is_shape_tensor
        for declared, size in list(zip(tensor.shape, shapes[tensor.name], strict=True))[1:]
        if declared < 0
    ]
    return min(sizes, default=1)
