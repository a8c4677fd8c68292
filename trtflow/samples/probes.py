"""Further calls, for the outputs and branches that the samples have not exercised."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from trtflow.artifacts import Manifest
from trtflow.config.precisions import precision_named
from trtflow.graph.facts import Scale
from trtflow.samples.cases import Case, Cases

_FIRST_DRAW = 4  # earlier ones are the corners' and the partitioner's
_SCALES: dict[Scale, float] = {"normal": 8, "unit": 1, "small": 1, "pixels": 255}
_MOST_CONSTANTS = 8


def largest_float(manifest: Manifest) -> float:
    """How large a generated float may be: an engine need not be right past what it was made for."""
    precision = precision_named(manifest.precision)
    if precision.is_quantized and manifest.conversion:
        return 0
    if not precision.can_overflow:
        return math.inf
    scales = manifest.conversion.scales if manifest.conversion else ()
    return _SCALES["pixels" if "pixels" in scales else "normal"]


class Probes:
    def __init__(self, cases: Cases, largest: float) -> None:
        self._cases, self._largest = cases, largest
        self._corner = cases.profiles.corners(("opt",))[0]
        self._draws = itertools.count(_FIRST_DRAW)

    def another(self) -> Case:
        """A new sample of the same kind as the others."""
        return replace(self._cases.varied(self._corner, next(self._draws)), optional=True)

    def reaching(self, sources: Collection[str]) -> Iterator[Case]:
        """Inputs of every scale, then `sources` at and around the constants that they meet."""
        cases = self._cases
        for (scale, peak), _ in itertools.product(_SCALES.items(), range(4)):
            if peak <= self._largest:
                yield replace(
                    cases.generated(self._corner, next(self._draws), scale), optional=True
                )
        for tensor in (tensor for tensor in cases.inputs if tensor.name in sources):
            constants = dict.fromkeys((*cases.domains[tensor.name].compared, 0))
            for constant, side in itertools.product(list(constants)[:_MOST_CONSTANTS], (0, 1, -1)):
                case = self.another()
                values = self._around(case.inputs[tensor.name], constant, side)
                if values is not None:
                    yield replace(case, inputs=case.inputs | {tensor.name: values})

    def _around(self, values: np.ndarray, constant: float, side: int) -> np.ndarray | None:
        """None where the input's type, or the engine, is not made for such values."""
        if values.dtype.kind == "b":
            return np.full_like(values, side > 0)
        if values.dtype.kind in "iu":
            limits = np.iinfo(values.dtype)
            fits = limits.min <= constant + side <= limits.max
            return np.full_like(values, int(constant) + side) if fits else None
        moved = constant + side * (np.abs(values.astype(np.float64)) + abs(constant) / 8 + 0.125)
        fits = np.abs(moved).max(initial=0) < self._largest
        return np.asarray(moved, values.dtype) if fits else None
