"""The samples on which a conversion measures its ranges."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from trtflow.artifacts import Shape
from trtflow.graph.facts import Scale
from trtflow.samples import synthetic
from trtflow.samples.cases import Cases
from trtflow.samples.records import Arrays

_ROWS = 2


class Calibration:
    """The user's samples, or random ones at each profile's largest shapes."""

    def __init__(self, cases: Cases, scales: Sequence[Scale]) -> None:
        self._cases, self._scales = cases, tuple(scales)
        self.kind: Literal["real", "random"] = "real" if cases.data else "random"
        dims = {t.dims[cases.axes[t.name]] for t in cases.inputs if t.name in cases.axes}
        apart = None not in dims and all(dims & {*tensor.dims} for tensor in cases.model.outputs)
        self._row_axes = cases.axes if apart else {}
        """Where samples don't mix, batch size changes no range, so fewer rows will do."""

    def _distinct(self, corners: tuple[str, ...]) -> list[dict[str, Shape]]:
        found = []
        for corner in self._cases.profiles.corners(corners):
            shapes = dict(corner.shapes)
            for name, axis in self._row_axes.items():
                shapes[name] = (*shapes[name][:axis], _ROWS, *shapes[name][axis + 1 :])
            if shapes not in found:
                found.append(shapes)
        return found

    def _rows_of(self, inputs: Arrays, rows: slice) -> Arrays:
        cut = {
            name: inputs[name][(slice(None),) * axis + (rows,)]
            for name, axis in self._row_axes.items()
        }
        return inputs | cut

    def a_few(self) -> list[Arrays]:
        """Two small calls."""
        return [self._rows_of(inputs, slice(_ROWS)) for inputs, _ in itertools.islice(self, 2)]

    def small_calls(self) -> Iterator[Arrays]:
        """All the samples, a few at a time, for a run that gives out many tensors."""
        for inputs, _ in self:
            count = max(
                (inputs[name].shape[axis] for name, axis in self._row_axes.items()), default=1
            )
            for start in range(0, count, _ROWS):
                yield self._rows_of(inputs, slice(start, start + _ROWS))

    def _largest(self) -> list[dict[str, Shape]]:
        every = self._distinct(("max",))

        def within(inner: dict[str, Shape], outer: dict[str, Shape]) -> bool:
            return all(
                a <= b for name in inner for a, b in zip(inner[name], outer[name], strict=True)
            )

        return [s for s in every if not any(s != other and within(s, other) for other in every)]

    @property
    def key(self) -> object:
        cases = self._cases
        if cases.data:
            return cases.data, cases.roles, self._distinct(("min", "max"))
        return cases.seed, cases.domains, self._scales, self._largest()

    def __iter__(self) -> Iterator[tuple[Arrays, bool]]:
        """Each call's inputs, and whether they are a worst case rather than typical."""
        cases = self._cases
        if cases.data:
            for case in cases.real(once=True):
                count = len(set(case.rows))  # the others repeat these, to fill a batch
                is_filled = count < len(case.rows)
                yield self._rows_of(case.inputs, slice(count)) if is_filled else case.inputs, False
            return
        seed = (cases.seed, synthetic.RANGES)
        turns = synthetic.turns(cases.inputs, cases.domains)
        for shapes in self._largest():
            for draw in range(max(len(self._scales) * turns, 2)):  # two at least, to flip the flags
                scale = self._scales[draw // turns % len(self._scales)]
                inputs = synthetic.generate(
                    cases.inputs, cases.domains, shapes, seed, draw=draw, scale=scale
                )
                yield inputs, scale == "pixels"
