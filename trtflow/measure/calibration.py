"""The samples on which a conversion measures its ranges."""

from collections.abc import Iterator
from typing import Literal

from trtflow.measure import synthetic
from trtflow.measure.cases import Cases
from trtflow.measure.data import Arrays

_ROWS = 2


class Calibration:
    """The user's samples, or random ones at each profile's largest shapes."""

    def __init__(self, cases: Cases) -> None:
        self._cases = cases
        self.kind: Literal["real", "random"] = "real" if cases.data else "random"
        self._shapes = [self._few_rows(c.shapes) for c in cases.profiles.corners(("max",))]

    def _few_rows(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Where samples don't mix, batch size changes no range: all batch sizes share the work."""
        cases, shapes = self._cases, dict(shapes)
        dims = {t.dims[cases.axes[t.name]] for t in cases.inputs if t.name in cases.axes}
        if None not in dims and all(dims & {*tensor.dims} for tensor in cases.model.outputs):
            for name, axis in cases.axes.items():
                shapes[name] = (*shapes[name][:axis], _ROWS, *shapes[name][axis + 1 :])
        return shapes

    @property
    def key(self) -> object:
        cases = self._cases
        return cases.data, cases.seed, cases.domains, self._ranges() if cases.data else self._shapes

    def _ranges(self) -> list[object]:
        return [
            self._few_rows(corner.shapes) for corner in self._cases.profiles.corners(("min", "max"))
        ]

    def __iter__(self) -> Iterator[Arrays]:
        cases = self._cases
        if cases.data:
            yield from (case.inputs for case in cases.real())
            return
        for shapes in self._shapes:
            yield from synthetic.at_several_scales(cases.inputs, cases.domains, shapes, cases.seed)
