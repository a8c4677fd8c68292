"""Testing on the original model that padding and merging calls changes no answer."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from trtflow.artifacts import (
    Batching,
    Context,
    Corner,
    Length,
    Shape,
    extent,
    resized,
    spell_shapes,
)
from trtflow.config.precisions import FP32
from trtflow.graph.cached import facts_of, versions
from trtflow.graph.decision_scores import with_scores
from trtflow.graph.row_sizes import first_across_rows
from trtflow.graph.size_tests import first_computed_test
from trtflow.measure.reference import Reference
from trtflow.runtime.padding import crop, fill
from trtflow.samples.cases import Cases
from trtflow.samples.records import Arrays
from trtflow.samples.sizes import MOST_VALUES, choose_sizes, masked_length
from trtflow.system.errors import CannotRun

# Of an output's largest value. At another size, ONNX Runtime adds up in another order.
_ROUNDING, _ROUNDING_BELOW_FP32 = 1e-4, 4e-3
_EVERY_SIZE_UP_TO = 64  # in a graph that tests its sizes
_HOSTILE = (np.nan, 1e4, -1e4)


class _Obstacle(Exception):
    pass


def find_batching(cases: Cases, most_sizes: int, context: Context) -> Batching:
    if any(cases.axes.get(tensor.name) != 0 for tensor in cases.inputs):
        return Batching(obstacle="not every input has the batch as its first axis")
    if hazard := facts_of(cases.model.path, context).row_hazard:
        return Batching(obstacle=hazard)
    profiles = cases.profiles
    length = masked_length(cases.inputs, cases.domains, profiles)
    with_length = choose_sizes(profiles, length, most_sizes) if length else []
    choices = (length, with_length, choose_sizes(profiles, None, most_sizes), most_sizes)
    # Ranges that differ only in their opt mostly have the same sizes, and then share one proof.
    lowest = [profile.at("min") for profile in profiles]
    samples = (cases.data and (cases.data, profiles), cases.roles, cases.seed)
    key = (cases.model.sha256, cases.inputs, choices, lowest, samples, versions())
    return context.cached(key, lambda _: _proven(_Tests(cases, context), *choices))


def _proven(
    tests: "_Tests",
    length: Length | None,
    with_length: list[dict[str, Shape]],
    without_length: list[dict[str, Shape]],
    most_sizes: int,
) -> Batching:
    obstacle = None
    if length:
        try:
            sizes = tests.modest(with_length, length)
            length = tests.length(length, sizes) if sizes else None
        except (_Obstacle, CannotRun) as found:
            length, obstacle = None, str(found)
    try:
        if not length:
            sizes = tests.modest(without_length, None) if len(without_length) > 1 else []
        if rows := len({extent(shapes, None)[0] for shapes in sizes}) > 1:
            tests.rows(length, sizes)
    except (_Obstacle, CannotRun) as found:
        return Batching(obstacle=str(found))
    if sizes and (rows or length):
        return Batching(rows, length, tuple(sizes), obstacle)
    if most_sizes < 2:
        obstacle = f"batching.max_sizes is {most_sizes}"
    return Batching(obstacle=obstacle or "neither the batch nor a masked length varies")


class _Tests:
    """Each raises an obstacle unless it passes."""

    def __init__(self, cases: Cases, context: Context) -> None:
        self._cases, self._context = cases, context
        self._reference = Reference(cases.model, context)
        self._outputs = [tensor.name for tensor in cases.model.outputs]
        facts = facts_of(cases.model.path, context)
        self._rounding = _ROUNDING if facts.precision == FP32 else _ROUNDING_BELOW_FP32
        self._named = [size for size in facts.special_sizes if size > 1]
        self._tests_sizes = bool(self._named or facts.operators.keys() & {"If", "Mod"})

    def _sample(self, shapes: dict[str, Shape], draw: int = 0) -> Arrays:
        """With some of the integers that the graph looks for, such as a separator's id."""
        inputs = self._cases.varied(Corner(0, "", shapes), draw).inputs
        random = np.random.default_rng(draw)
        for name, domain in self._cases.domains.items():
            named = [int(n) for n in domain.compared if domain.low <= n < domain.high]
            if named and domain.kind == "integer":
                array = inputs[name]
                planted = random.choice(named, array.shape).astype(array.dtype)
                inputs = inputs | {name: np.where(random.random(array.shape) < 0.2, planted, array)}
        return inputs

    def modest(
        self, sizes: list[dict[str, Shape]], length: Length | None
    ) -> list[dict[str, Shape]]:
        """Without those whose outputs would be huge, as a language model's scores soon are."""
        if not sizes:
            return sizes
        values = sum(array.size for array in self._run(self._sample(sizes[0])).values())
        each = values / math.prod(extent(sizes[0], length))
        return [s for s in sizes if each * math.prod(extent(s, length)) <= MOST_VALUES]

    def _run(self, inputs: Arrays, reference: Reference | None = None) -> Arrays:
        """Scores that have no batch axis are left out."""
        shapes = {name: array.shape for name, array in inputs.items()}
        self._context.progress(spell_shapes(shapes))
        found, rows = (reference or self._reference).compute(inputs), extent(shapes, None)[0]
        found = {name: array for name, array in found.items() if array.shape[:1] == (rows,)}
        for name in (name for name in self._outputs if name not in found):
            raise _Obstacle(f'"{name}" does not have the batch as its first axis')
        return found

    def _to_try(self, low: int, high: int) -> list[int]:
        """Sizes from `low` to below `high`."""
        sizes = {low, low + 1, low + 2}
        sizes.update(size + step for size in self._named for step in (-1, 0, 1))
        if self._tests_sizes:
            sizes.update(range(_EVERY_SIZE_UP_TO + 1))
        return sorted(size for size in sizes if max(low, 1) <= size < high)

    def _lowest(self, length: Length | None, axis: int) -> int:
        return max(min(extent(p.at("min"), length)[axis] for p in self._cases.profiles), 1)

    def _require_same(
        self, got: Arrays, right: Arrays, when: str, *, exactly: bool = False
    ) -> None:
        for name, array in right.items():
            other = got[name]
            if array.shape == other.shape and np.array_equal(array, other):
                continue
            rounds = not exactly and array.dtype.kind not in "iub"
            margin = self._rounding * _typical_peak(array) if rounds else 0
            if array.shape != other.shape or not np.allclose(
                other, array, 0, margin, equal_nan=True
            ):
                raise _Obstacle(f'"{name}" changes with {when}')

    def rows(self, length: Length | None, sizes: list[dict[str, Shape]]) -> None:
        """At the shortest length, and at each value that the other dimensions have in `sizes`."""
        groups: dict[str, list[dict[str, Shape]]] = {}
        for shapes in sizes:
            groups.setdefault(spell_shapes(resized(shapes, length, 0, 0)), []).append(shapes)
        for group in groups.values():
            rows, tokens = zip(*(extent(shapes, length) for shapes in group), strict=True)
            self._rows_at(resized(group[0], length, max(*rows, 2), min(tokens)), set(rows))

    def _rows_at(self, shapes: dict[str, Shape], padded: set[int]) -> None:
        inputs, most = self._sample(shapes), extent(shapes, None)[0]
        right = self._run(inputs)
        counts = {
            *self._to_try(self._lowest(None, 0), most),
            *(padded if self._tests_sizes else ()),
        }
        # The last rows come to other places, in batches of other sizes.
        for count in sorted(counts - {most}):
            last = slice(most - count, most)
            when = f"the other rows or their number, between a batch of {count} and one of {most}"
            self._require_same(self._run(_rows(inputs, last)), _rows(right, last), when)
        moved = self._run({name: np.roll(array, 1, 0) for name, array in inputs.items()})
        rolled = {name: np.roll(array, 1, 0) for name, array in right.items()}
        self._require_same(moved, rolled, "a row's place in the batch")
        count = min(max(self._lowest(None, 0), 2), most - 1)
        few, more = (_rows(inputs, slice(rows)) for rows in (count, count + 1))
        seen = [right, *self._beside_other_rows(more)]
        path, scratch = self._cases.model.path, self._context.cache.new_folder()
        if node := first_across_rows(path, few, more, scratch):
            raise _Obstacle(f"the {node} works across rows")
        if not any(_varies(outputs[name] for outputs in seen) for name in right):
            raise _Obstacle(
                "the outputs are the same for every sample that was tried. Give real ones:  data=FILE"
            )

    def _beside_other_rows(self, inputs: Arrays) -> Iterator[Arrays]:
        """The first or the last row stays, and must give the very same bits."""
        shapes, right = {name: array.shape for name, array in inputs.items()}, self._run(inputs)
        others = [self._sample(shapes, draw=1), {n: np.zeros_like(a) for n, a in inputs.items()}]
        if any(array.dtype.kind == "f" for array in inputs.values()):
            others += [_filled_with(value, others[0]) for value in _HOSTILE]
        for other, kept in itertools.product(others, (slice(0, 1), slice(-1, None))):
            mixed = {name: array.copy() for name, array in other.items()}
            for name, array in mixed.items():
                array[kept] = inputs[name][kept]
            # A merged batch that fails is run again call by call, so a refusal harms no other row.
            with suppress(CannotRun):
                got = self._run(mixed)
                self._require_same(
                    _rows(got, kept), _rows(right, kept), "the other rows", exactly=True
                )
                yield got

    def length(self, length: Length, sizes: list[dict[str, Shape]]) -> Length:
        """Gives it with the axes of the outputs as well."""
        padded = sorted({extent(shapes, length)[1] for shapes in sizes})
        low, longest = self._lowest(length, 1), padded[-1]
        rows = max(self._lowest(None, 0), min(max(extent(s, length)[0] for s in sizes), 2))
        self._refuse_computed_tests(length, sizes, low, longest)
        tried = {*self._to_try(low, longest), *padded[:-1], *(size - 1 for size in padded)}
        found, reference = None, self._with_scores()
        for tokens in sorted(size for size in tried if size >= low):
            targets = {next(size for size in padded if size > tokens)}
            if tokens in (low + 2, padded[0] - 1):  # beside a longer call, it is padded further
                targets.add(longest)
            sample = self._sample(resized(sizes[0], length, rows, tokens))
            calls = [(each, self._run(each, reference)) for each in _masked(sample, length.mask)]
            for each in self._rare(sample, length) if tokens in (low + 2, longest - 1) else ():
                with suppress(CannotRun):  # a call that fails alone need not be right padded
                    calls.append((each, self._run(each, reference)))
            for (inputs, right), target in itertools.product(calls, sorted(targets)):
                got = self._run(_padded(inputs, resized(sizes[0], length, rows, target)), reference)
                own = {name: array for name, array in right.items() if name in got}
                found = found or _with_outputs(length, own, got, tokens, target)
                when = f'the padding under "{length.mask}", from {tokens} to {target}'
                self._require_same(crop(got, found, 0, rows, tokens), own, when)
        if found is None:
            raise _Obstacle(f'"{length.mask}" has no length to pad to')
        names = [*length.axes, *self._outputs]
        return replace(found, axes={name: found.axes[name] for name in names if name in found.axes})

    def _refuse_computed_tests(
        self, length: Length, sizes: list[dict[str, Shape]], low: int, longest: int
    ) -> None:
        fewest = self._lowest(None, 0)
        more = min(fewest + 1, max(extent(shapes, length)[0] for shapes in sizes))
        calls = {
            tokens: self._sample(resized(sizes[0], length, rows, tokens))
            for rows, tokens in ((fewest, low), (more, longest))
        }
        scratch = self._context.cache.new_folder()
        if node := first_computed_test(self._cases.model.path, calls, scratch):
            raise _Obstacle(f"the {node} tests a size other than the length")

    def _with_scores(self) -> Reference:
        model, context = self._cases.model, self._context
        path = with_scores(model.path, context.cache.new_folder())
        return (
            self._reference if path == model.path else Reference(replace(model, path=path), context)
        )

    def _rare(self, sample: Arrays, length: Length) -> Iterator[Arrays]:
        """What samples seldom have: a long masked end, two tokens in turn, other flags all off,
        and indices of -1."""
        mask, domains = sample[length.mask], self._cases.domains
        first_only = np.zeros_like(mask)
        first_only[:, 0] = 1
        yield sample | {length.mask: first_only}
        full = sample | {length.mask: np.ones_like(mask)}
        others = {name: array for name, array in sample.items() if name != length.mask}
        yield (
            full
            | {  # padding can't win a maximum over many different values
                name: array[:, np.arange(array.shape[1]) % 2]
                for name, array in others.items()
                if length.axes.get(name) == (1,)
            }
        )
        flags = [n for n in others if n in length.axes and domains[n].high <= 2]
        if flags:
            yield full | {name: np.zeros_like(others[name]) for name in flags}
        for name in (n for n in others if others[n].dtype.kind == "i" and n not in flags):
            yield full | {name: np.full_like(others[name], -1)}


def _masked(inputs: Arrays, mask: str) -> list[Arrays]:
    """With nothing masked; and with holes and an end, behind a first place that is kept."""
    shape, dtype = inputs[mask].shape, inputs[mask].dtype
    holes = np.random.default_rng(shape).random(shape) < 0.7
    holes[:, -1], holes[:, 0] = False, True
    return [inputs | {mask: kept.astype(dtype)} for kept in (np.ones_like(holes), holes)]


def _filled_with(value: float, inputs: Arrays) -> Arrays:
    """In place of every float."""
    return {n: np.full_like(a, value) if a.dtype.kind == "f" else a for n, a in inputs.items()}


def _varies(batches: Iterable[np.ndarray]) -> bool:
    first, *others = itertools.chain.from_iterable(batches)
    return any(row.tobytes() != first.tobytes() for row in others)


def _typical_peak(values: np.ndarray) -> float:
    """The largest value, but for a few huge ones, such as a masked score."""
    sizes = np.abs(values[np.isfinite(values)])
    if not sizes.size:
        return 0.0
    lower_quartile = float(np.percentile(sizes[:: sizes.size // 10**5 + 1], 25))
    return min(float(sizes.max()), 100 * lower_quartile + 1)


def _rows(arrays: Arrays, rows: slice) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def _padded(inputs: Arrays, shapes: Mapping[str, Shape]) -> Arrays:
    padded = {name: np.empty(shapes[name], array.dtype) for name, array in inputs.items()}
    for name, array in inputs.items():
        fill(padded[name], [array])
    return padded


def _with_outputs(length: Length, short: Arrays, long: Arrays, tokens: int, target: int) -> Length:
    axes = {
        name: tuple(
            axis
            for axis, sizes in enumerate(zip(array.shape, long[name].shape, strict=False))
            if sizes == (tokens, target)
        )
        for name, array in short.items()
    }
    return replace(length, axes=length.axes | {name: each for name, each in axes.items() if each})
