"""The calls that check an engine: real samples at their own shapes, then the corners."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trtflow.artifacts import Context, Corner, Model, Profile, Profiles, Shape, Tensor, spell_shapes
from trtflow.config.settings import Sampling
from trtflow.graph.cached import facts_of
from trtflow.graph.facts import Domain, Scale
from trtflow.samples import borrowing, synthetic
from trtflow.samples.between import shapes_between, shapes_with_size
from trtflow.samples.data import Data, as_input, data_of
from trtflow.samples.records import LABELS, Arrays, Record
from trtflow.system.errors import TrtflowError

ROLES = ("calibrate", "check", "holdout", "calibrate")
"""What the samples are for, in turn, where one may not be judged on what shaped it."""
_BATCH_NAME = re.compile(r"batch|^(n|b|bs)$", re.IGNORECASE)
_OTHER_NAME = re.compile(r"seq|len|time|frame|token|step|node|edge|point|^t$", re.IGNORECASE)


@dataclass(frozen=True)
class Case:
    """One call. `rows` names the samples along the batch axis, or the call as a whole."""

    profile: int
    shapes: dict[str, Shape]
    inputs: Arrays
    rows: tuple[str, ...]
    expected: Arrays = field(default_factory=dict)
    generated: bool = False
    borrowed: bool = False
    """Made of real samples that other calls have shown already."""
    is_padded_size: bool = False
    """Made for one of the engine's padded sizes, and run only there."""
    optional: bool = False
    """If the model refuses it, `fallback` is tried, or it is left out."""
    fallback: "Case | None" = None
    columns: Arrays = field(default_factory=dict)
    """For scores: the labels and other columns of its rows."""


def batch_axes(inputs: Sequence[Tensor]) -> dict[str, int]:
    """Where samples are stacked, in the inputs that have such an axis.

    That is a dimension named like a batch; else the first, unless it is named like a sequence.
    """
    data = [tensor for tensor in inputs if tensor.shape and not tensor.is_shape_tensor]
    named = {
        tensor.name: axis
        for tensor in data
        for axis, dim in reversed(list(enumerate(tensor.dims)))
        if dim and _BATCH_NAME.search(dim)
    }
    lead = max(data, key=lambda tensor: len(tensor.shape), default=None)
    if named or lead is None or _OTHER_NAME.search(lead.dims[0] or ""):
        return named
    if len(lead.shape) == 1 and lead.shape[0] >= 0:
        return {}
    first = (lead.shape[0], lead.dims[0])
    return {tensor.name: 0 for tensor in data if (tensor.shape[0], tensor.dims[0]) == first}


def batch_size(inputs: Sequence[Tensor], shapes: Mapping[str, Shape]) -> int:
    return next((shapes[name][axis] for name, axis in batch_axes(inputs).items()), 1)


def typed_inputs(model: Model, built: Sequence[Tensor]) -> list[Tensor]:
    """The model's inputs in their own types, with the backend's word on which are shape tensors."""
    shape_tensors = {tensor.name for tensor in built if tensor.is_shape_tensor}
    return [replace(t, is_shape_tensor=t.name in shape_tensors) for t in model.inputs]


class Cases:
    def __init__(
        self,
        model: Model,
        built: Sequence[Tensor],
        domains: Mapping[str, Domain],
        profiles: Profiles,
        data: Data | None,
        seed: int,
        roles: tuple[str, ...],
        columns: bool = False,
    ) -> None:
        self._has_columns = columns
        self.model, self.domains, self.profiles = model, domains, profiles
        self.data, self.seed, self.roles = data, seed, roles
        self.inputs = typed_inputs(model, built)
        self.axes = batch_axes(self.inputs)

    def __iter__(self) -> Iterator[Case]:
        reached = set()
        for case in self.real():
            reached.add((case.profile, *case.shapes.values()))
            yield case
        has_flags = any(t.dtype == "bool" and np.prod(t.shape) == 1 for t in self.inputs)
        draws = max(2 if has_flags else 1, synthetic.turns(self.inputs, self.domains))
        for corner in self.profiles.corners():
            if (corner.profile, *(corner.shapes[t.name] for t in self.inputs)) not in reached:
                for draw in range(1 if self.data else draws):
                    yield self._borrowed(corner, draw)

    def between(self, special_sizes: Sequence[int] = ()) -> Iterator[Case]:
        """Calls between the corners of each profile: at seeded shapes, and at these sizes."""
        for index, profile in enumerate(self.profiles):
            for size in special_sizes:
                for shapes in shapes_with_size(profile, self.inputs, size):
                    corner = Corner(index, spell_shapes(shapes), shapes)
                    yield replace(self._borrowed(corner), optional=True)
            for free, tame in self.drawn_between(index):
                fallback = self._borrowed(tame) if tame != free else None
                yield replace(self._borrowed(free), optional=True, fallback=fallback)

    def drawn_between(self, profile: int) -> Iterator[list[Corner]]:
        """The pairs of `shapes_between`."""
        for pair in shapes_between(self.profiles[profile], self.inputs, self._stream):
            yield [Corner(profile, spell_shapes(shapes), shapes) for shapes in pair]

    def at_sizes(self, sizes: Sequence[dict[str, Shape]]) -> Iterator[Case]:
        """A call at each padded size, but for the corners, which have theirs."""
        corners = [corner.shapes for corner in self.profiles.corners()]
        for shapes in (shapes for shapes in sizes if shapes not in corners):
            corner = Corner(self.profiles.first_holding(shapes), spell_shapes(shapes), shapes)
            yield replace(self._borrowed(corner), is_padded_size=True)

    @property
    def _stream(self) -> tuple[int, int]:
        is_holdout = self.roles == ("holdout",)
        return self.seed, synthetic.HOLDOUT if is_holdout else synthetic.VALIDATION

    def generated(self, corner: Corner, draw: int = 0, scale: Scale = "normal") -> Case:
        inputs = synthetic.generate(
            self.inputs, self.domains, corner.shapes, self._stream, draw=draw, scale=scale
        )
        count = batch_size(self.inputs, corner.shapes)
        first = draw * count
        rows = tuple(f"generated row {row} at {corner}" for row in range(first, first + count))
        return Case(corner.profile, self.shapes_of(inputs), inputs, rows, generated=True)

    @functools.cached_property
    def _lender(self) -> Case | None:
        """The real call with the most samples, among the first."""
        first = itertools.islice(self.real(once=True), 3)
        filled = (case for case in first if all(array.size for array in case.inputs.values()))
        return max(filled, key=lambda case: len(set(case.rows)), default=None)

    def _borrowed(self, corner: Corner, draw: int = 0, *, texts: bool = True) -> Case:
        """Real samples brought to these shapes, since an engine is made for values like theirs."""
        case = self.generated(corner, draw)
        if self._lender is None:
            return case
        inputs = borrowing.borrow(
            self.inputs, self.domains, self.axes, self._lender.inputs, case.inputs, texts=texts
        )
        return replace(case, inputs=inputs, borrowed=True)

    def varied(self, corner: Corner, draw: int) -> Case:
        """A new sample: random, or with `data`, drawn from the values of the real ones."""
        case = self._borrowed(corner, draw, texts=False)
        if not case.borrowed:
            return case
        return replace(
            case, inputs=borrowing.vary(case.inputs, (*self._stream, draw)), borrowed=False
        )

    def _real_at(self, corner: Corner) -> Case | None:
        first = itertools.islice(self.real(), 8)
        return next((case for case in first if case.shapes == corner.shapes), None)

    def at(self, corner: Corner) -> Case:
        """The call that validation makes at these shapes: real samples, or ones made from them."""
        return self._real_at(corner) or self._borrowed(corner)

    def smallest_batch(self) -> Corner:
        """The first profile's opt shapes, with as few rows as it takes."""
        profile = self.profiles[0]
        shapes = profile.at("opt")
        for name, axis in self.axes.items():
            shapes[name] = _with(shapes[name], axis, max(profile[name].min[axis], 1))
        return Corner(0, "the smallest batch", shapes)

    def shapes_of(self, arrays: Arrays) -> dict[str, Shape]:
        return {
            t.name: tuple(map(int, arrays[t.name].flat))
            if t.is_shape_tensor
            else arrays[t.name].shape
            for t in self.inputs
        }

    def records(self) -> Iterator[Record]:
        """The user's files, with arrays of the inputs' own rank."""
        if self.data:
            for record in self.data.records(self.model, self.profiles, columns=self._has_columns):
                yield from self._ranked(record)

    def _ranked(self, record: Record) -> Iterator[Record]:
        extra = {t.name: record.inputs[t.name].ndim - len(t.shape) for t in self.inputs}
        arrays = record.inputs | record.expected
        if (
            set(extra.values()) == {1}
            and len({len(a) if a.ndim else 0 for a in arrays.values()}) == 1
        ):
            for row in range(len(next(iter(arrays.values())))):  # whole calls, stacked
                inputs, expected = (
                    {name: np.asarray(array[row]) for name, array in part.items()}
                    for part in (record.inputs, record.expected)
                )
                columns = {n: np.asarray(a[row]) for n, a in record.columns.items() if a.ndim}
                yield Record(f"{record.label}[{row}]", inputs, expected, columns=columns)
            return
        inputs, expected = dict(record.inputs), dict(record.expected)
        for tensor in self.inputs:
            if (
                extra[tensor.name] == -1 and tensor.name in self.axes
            ):  # one sample, with no batch axis
                inputs[tensor.name] = np.expand_dims(inputs[tensor.name], self.axes[tensor.name])
            elif extra[tensor.name]:
                raise TrtflowError(
                    f'data: "{tensor.name}" in {record.label} has the shape '
                    f"{list(inputs[tensor.name].shape)}, but the model takes {tensor.spelled}."
                )
        for tensor in self.model.outputs if -1 in extra.values() else ():
            if tensor.name in expected and expected[tensor.name].ndim == len(tensor.shape) - 1:
                expected[tensor.name] = expected[tensor.name][None]
        columns = {n: a[None] if -1 in extra.values() else a for n, a in record.columns.items()}
        yield replace(record, inputs=inputs, expected=expected, columns=columns)

    def count(self) -> int:
        return sum(max(self._rows(record), 1) for record in self.records())

    def _rows(self, record: Record) -> int:
        """How many samples a record holds; 0 if it can only be run whole."""
        counts = {record.inputs[name].shape[axis] for name, axis in self.axes.items()}
        if len(counts) > 1 and not self.profiles.holds(self.shapes_of(record.inputs)):
            raise TrtflowError(f"data: the arrays of {record.label} have {sorted(counts)} rows.")
        count = counts.pop() if len(counts) == 1 else 0
        return 0 if None in self._output_axes(record, count).values() else count

    def real(self, *, once: bool = False) -> Iterator[Case]:
        """Every sample of our roles, in every profile that can hold it or in the first."""
        turns, number = [0] * len(self.profiles), 0
        for record in self.records():
            count = self._rows(record)
            roles = np.array(ROLES)[np.arange(number, number + max(count, 1)) % len(ROLES)]
            rows, number = np.flatnonzero(np.isin(roles, self.roles)), number + max(count, 1)
            placed = not len(rows)
            for index, profile in enumerate(self.profiles if len(rows) else ()):
                if once and placed:
                    break
                for case in self._regrouped(record, rows if count else None, index, profile, turns):
                    placed = True
                    yield case
            if not placed:
                shapes = spell_shapes(self.shapes_of(record.inputs))
                raise TrtflowError(
                    f"data: no profile holds {record.label}: {shapes}{self.profiles.listing}"
                    "\n  Widen the range, or leave that sample out."
                )

    def _regrouped(
        self,
        record: Record,
        rows: np.ndarray | None,
        index: int,
        profile: Profile,
        turns: list[int],
    ) -> Iterator[Case]:
        shapes = self.shapes_of(record.inputs)
        if rows is None:
            if profile.holds(shapes):
                yield self._case(record, index, None, {})
            return
        count, out_axes = len(rows), self._output_axes(record, self._rows(record))
        name, axis = next(iter(self.axes.items()))
        low, opt, high = (max(getattr(profile[name], c)[axis], 1) for c in ("min", "opt", "max"))
        if not profile.holds(shapes | {n: _with(shapes[n], a, opt) for n, a in self.axes.items()}):
            return
        start = 0
        while start < count:
            # The first calls take the sizes of the corners; too few rows are repeated to fill one.
            corners = list(dict.fromkeys((opt, low, high)))
            is_corner = turns[index] < len(corners)
            size = corners[turns[index]] if is_corner else min(max(count - start, low), high)
            turns[index] += 1
            yield self._case(record, index, rows[np.arange(start, start + size) % count], out_axes)
            start += size

    def _output_axes(self, record: Record, count: int) -> dict[str, int | None]:
        return {
            tensor.name: output_axis(self.inputs, tensor, record.expected[tensor.name].shape, count)
            for tensor in self.model.outputs
            if tensor.name in record.expected
        }

    def _case(
        self,
        record: Record,
        profile: int,
        rows: np.ndarray | None,
        out_axes: Mapping[str, int | None],
    ) -> Case:
        def pick(array: np.ndarray, axis: int | None) -> np.ndarray:
            if rows is None or axis is None:
                return np.asarray(array)
            return np.asarray(array[(slice(None),) * axis + (rows,)])

        inputs = {
            t.name: as_input(t, pick(record.inputs[t.name], self.axes.get(t.name)), record.label)
            for t in self.inputs
        }
        expected = {
            name: pick(array, out_axes.get(name)) for name, array in record.expected.items()
        }
        labels = [record.label]
        if rows is not None:
            labels = [
                record.names[r] if record.names else f"row {r} of {record.label}" for r in rows
            ]
        columns = self._columns(record, rows) if self._has_columns else {}
        return Case(
            profile, self.shapes_of(inputs), inputs, tuple(labels), expected, columns=columns
        )

    def _columns(self, record: Record, rows: np.ndarray | None) -> Arrays:
        """What has no row for each sample is left out, but for the labels."""
        count = self._rows(record)
        if rows is None or count == 1:  # the whole of a column is then one sample's
            own = {n: a[0] if a.shape[:1] == (1,) else a for n, a in record.columns.items()}
            return {n: np.stack([a] * (1 if rows is None else len(rows))) for n, a in own.items()}
        columns = {n: a[rows] for n, a in record.columns.items() if a.shape[:1] == (count,)}
        if LABELS in record.columns.keys() - columns.keys():
            shape = list(record.columns[LABELS].shape)
            raise TrtflowError(f"data: {record.label} has {count} samples, and labels of {shape}.")
        return columns

    def few_rows(self, case: Case, first: str, count: int = 2) -> Case:
        """The sample of that name and the next few, where the model takes any number."""
        if len(case.rows) < 2:  # a call that must run whole has one label
            return case
        rows = sorted(range(len(case.rows)), key=lambda row: case.rows[row] != first)[:count]
        cut = {name: case.inputs[name].take(rows, axis) for name, axis in self._free_axes.items()}
        if not cut:
            return case
        return replace(case, inputs=case.inputs | cut, rows=tuple(case.rows[row] for row in rows))

    def first_rows(self, inputs: Arrays) -> Arrays:
        counts = {inputs[name].shape[axis] for name, axis in self._free_axes.items()}
        labels = tuple(map(str, range(counts.pop()))) if len(counts) == 1 else ()
        return self.few_rows(Case(0, {}, inputs, labels), "0").inputs

    @property
    def _free_axes(self) -> dict[str, int]:
        """The batch axes that take any number of rows."""
        dynamic = (t for t in self.inputs if t.name in self.axes and t.shape[self.axes[t.name]] < 0)
        return {tensor.name: self.axes[tensor.name] for tensor in dynamic}


def output_axis(inputs: Sequence[Tensor], output: Tensor, shape: Shape, count: int) -> int | None:
    """The batch axis of an output, if it has one with `count` rows."""
    axes = batch_axes(inputs)
    names = {tensor.dims[axes[tensor.name]] for tensor in inputs if tensor.name in axes} - {None}
    axis = next((axis for axis, dim in enumerate(output.dims) if dim in names), 0)
    return axis if axes and axis < len(shape) and shape[axis] == count else None


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def cases_for(
    model: Model,
    built: Sequence[Tensor],
    profiles: Profiles,
    sampling: Sampling,
    context: Context,
    *,
    building: bool = False,
    calibrating: bool = False,
    calibrated: bool = False,
    columns: bool = False,
) -> Cases:
    """The run's samples: those that calibrate, those that did not, or all.

    With `building`, they are for making an engine, which must never see the held-out ones.
    """
    roles: tuple[str, ...] = ROLES
    if calibrating:
        roles = ("calibrate",)
    elif context.data_part == "holdout" and not building:
        roles = ("holdout",)
    elif context.data_part != "all":
        roles = ("calibrate", "check")
    if calibrated:
        roles = tuple(role for role in roles if role != "calibrate")
    domains, data = facts_of(model.path, context).domains, data_of(sampling, model, context)
    return Cases(model, built, domains, profiles, data, sampling.seed, roles, columns)
