"""A metric's mean, and which outputs it can see."""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from trtflow.measure.budget import Budget
from trtflow.samples.cases import Case
from trtflow.samples.records import Arrays
from trtflow.system.errors import TrtflowError

_PROBED_CALLS = 16


class _Mean:
    def __init__(self) -> None:
        self.total = self.weight = 0.0

    def add(self, value: float, weight: int) -> None:
        self.total += value * weight
        self.weight += weight

    @property
    def value(self) -> float:
        return self.total / self.weight


class Scoring:
    """The first calls are also scored with one output ruined, to learn what the metric sees."""

    def __init__(self, budget: Budget, function: Callable[[Arrays, Arrays], float], real: bool):
        self._budget, self._function, self._real = budget, function, real
        self._mean, self._calls, self._tells_apart = _Mean(), 0, False
        self._ruined: defaultdict[tuple[str, int], _Mean] = defaultdict(_Mean)

    def add(self, case: Case, got: Arrays, right: Arrays) -> None:
        """A task's metric means little on generated inputs, so they count only without `data`."""
        if (self._real and case.generated) or any(got[n].shape != right[n].shape for n in right):
            return
        weight = len(case.rows) or 1
        self._mean.add(self._score(got, right), weight)
        self._calls += 1
        if self._calls > _PROBED_CALLS and self._tells_apart:
            return
        perfect = self._score_or_nan(right, right)
        for name, array in right.items():
            for way, broken in enumerate(ruined(array)):
                value = self._score_or_nan(right | {name: broken}, right)
                self._tells_apart |= not np.array_equal(value, perfect, equal_nan=True)
                self._ruined[name, way].add(value, weight)

    def _score(self, got: Arrays, right: Arrays) -> float:
        """On copies, since the user's function may change what it is given."""
        got, right = ({name: a.copy() for name, a in arrays.items()} for arrays in (got, right))
        return float(self._function(got, right))

    def _score_or_nan(self, got: Arrays, right: Arrays) -> float:
        try:
            with np.errstate(all="ignore"):
                return self._score(got, right)
        except Exception:  # a function that refuses a ruined output has seen it
            return math.nan

    def mean(self) -> float | None:
        if not self._calls:
            return None
        if not self._tells_apart:
            raise TrtflowError(
                f"{self._budget.metric} gives the same score to right outputs and to ruined ones,"
                " so it checks nothing.\n  Name another metric, or bound the error alone:"
                "  validate.metric=null validate.metric_min=null validate.metric_max=null validate.tolerance=0.1"
            )
        return self._mean.value

    def vouched_for(self) -> set[str]:
        """The outputs that can't be ruined without taking the metric out of its bounds."""
        means = self._ruined.items()
        return {name for (name, _), mean in means if self._budget.metric_breach(mean.value)}


def ruined(array: np.ndarray) -> list[np.ndarray]:
    opposite = np.asarray(~array if array.dtype.kind in "ub" else -array)
    return [np.zeros_like(array), np.roll(array, 1), opposite]
