"""A task's scores over a whole labelled set, for a reference and for an engine."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trtflow.artifacts import Score
from trtflow.measure.accuracy import answers, most_accurate
from trtflow.measure.budget import ACCURACY, score_function
from trtflow.measure.scoring import ruined
from trtflow.samples.cases import Case, Cases, output_axis
from trtflow.samples.records import Arrays, stacked
from trtflow.system.errors import TrtflowError, describe, listed

_Z = 1.96
_FEWEST_DRAWS, _MOST_DRAWS, _SECONDS = 20, 200, 5.0


class Samples(Mapping[str, np.ndarray]):
    """Labels, other columns and inputs, a row for each sample. Inputs are read only if asked for."""

    def __init__(
        self, names: Sequence[str], read: Callable[[str], np.ndarray], rows: np.ndarray
    ) -> None:
        self._names, self._read, self._rows = names, read, rows

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(f'the samples have no "{name}", only {listed(self._names)}')
        return self._read(name)[self._rows]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Scores:
    """Collects the outputs of each real sample once."""

    def __init__(
        self, cases: Cases, max_drops: Mapping[str, float | None], *, one_model: bool = True
    ) -> None:
        self._cases, self._max_drops, self._one_model = cases, max_drops, one_model
        self._rows: dict[str, tuple[Arrays, Arrays]] = {}
        self._columns: dict[str, list[Any]] = {}
        self._read: Arrays = {}
        self.vouched_for: set[str] = set()
        """The outputs that can't be ruined without a score dropping by too much."""

    def add(self, case: Case, got: Arrays, right: Arrays) -> None:
        if case.generated or any(got[name].shape != right[name].shape for name in right):
            return
        outputs = [tensor for tensor in self._cases.model.outputs if tensor.name in right]
        axes = {
            t.name: output_axis(self._cases.inputs, t, right[t.name].shape, len(case.rows))
            for t in outputs
        }
        if len(set(case.rows)) > 1 and (whole := [name for name in axes if axes[name] is None]):
            raise TrtflowError(
                f"a score needs each sample's own outputs, but {listed(whole)} has no batch axis."
                " Score them one at a time:  +dims.batch=1"
            )
        for row, label in enumerate(case.rows):
            if label not in self._rows:
                self._rows[label] = (_row_of(got, axes, row), _row_of(right, axes, row))
                for name, column in case.columns.items():
                    self._columns.setdefault(name, []).append(column[row])

    def _column(self, name: str) -> np.ndarray:
        if name not in self._read:
            self._read[name] = stacked(self._columns.get(name) or self._inputs(name))
        return self._read[name]

    def _inputs(self, name: str) -> list[np.ndarray]:
        found, axis = {}, self._cases.axes.get(name)
        for case in self._cases.real(once=True):
            is_split = axis is not None and case.inputs[name].shape[axis] == len(case.rows)
            for row, label in enumerate(case.rows):
                found[label] = _row_of(case.inputs, {name: axis if is_split else None}, row)[name]
        return [found[label] for label in self._rows]

    def results(self) -> tuple[Score, ...]:
        if not self._rows:
            return ()
        for name, column in self._columns.items():
            if len(column) != len(self._rows):
                raise TrtflowError(f'data: only some of the samples have "{name}".')
        got, right = (
            {name: stacked([pair[side][name] for pair in self._rows.values()]) for name in first}
            for side, first in enumerate(next(iter(self._rows.values())))
        )
        return tuple(self._result(name, got, right) for name in self._max_drops)

    def _samples(self, rows: np.ndarray) -> Samples:
        names = [*self._columns, *(tensor.name for tensor in self._cases.inputs)]
        return Samples(names, self._column, rows)

    def _score(self, name: str, outputs: Arrays, rows: np.ndarray) -> float:
        """Indexing copies, so the user's function may change what it is given."""
        own = {key: _each(np.copy, array[rows]) for key, array in outputs.items()}
        try:
            return float(score_function(name)(own, self._samples(rows)))
        except TrtflowError:
            raise
        except Exception as error:
            raise TrtflowError(f"the score {name} raised {describe(error)}") from error

    def _score_or_nan(self, name: str, outputs: Arrays, rows: np.ndarray) -> float:
        try:
            with np.errstate(all="ignore"):
                return self._score(name, outputs, rows)
        except TrtflowError:
            return math.nan

    def _result(self, name: str, got: Arrays, right: Arrays) -> Score:
        every, most, doubt = np.arange(len(self._rows)), self._max_drops[name], None
        if name == ACCURACY:
            output = most_accurate(right, self._samples(every))
            got, right = {output: got[output]}, {output: right[output]}
            doubt = self._doubt(got, right, self._samples(every))
        reference = self._score(name, right, every)
        if not math.isfinite(reference):
            raise TrtflowError(f"the score {name} is {reference} for the model itself.")
        if doubt and most is not None:
            raise TrtflowError(
                f"the model's own accuracy is {reference:.3g}, so a drop in it judges nothing: {doubt}."
                "\n  Check the labels and the preprocessing."
                " For the labels of files, preprocess.classes gives the model's order."
            )
        sees = () if doubt else self._probe(name, right, reference, every)
        value = self._score_or_nan(name, got, every)
        if not math.isfinite(value):
            return Score(name, reference, None, len(every), None, most, sees)
        drop, width = reference - value, self._half_width(name, got, right, reference)
        interval = None if width is None else (drop - width, drop + width)
        return Score(name, reference, value, len(every), interval, most, sees)

    def _doubt(self, got: Arrays, right: Arrays, samples: Samples) -> str | None:
        """None for a search's few held-out samples, or where another model gets the labels right."""
        if self._cases.roles == ("holdout",):
            return None
        doubt = answers(right, samples).doubt
        return doubt if self._one_model or answers(got, samples).doubt else None

    def _probe(
        self, name: str, right: Arrays, reference: float, every: np.ndarray
    ) -> tuple[str, ...]:
        """Score ruined outputs, to learn what it sees and which way is better."""
        drops, sees = [], []
        for output, array in right.items():
            for way in range(3):
                broken = _each(lambda each, way=way: ruined(each)[way], array)  # type: ignore[misc]
                drops.append(reference - self._score_or_nan(name, right | {output: broken}, every))
                if not drops[-1] <= 0:
                    sees.append(output)
                if (most := self._max_drops[name]) is not None and not drops[-1] <= most:
                    self.vouched_for.add(output)
        if not any(drops):
            raise TrtflowError(
                f"the score {name} is {reference:.6g} for right outputs and for ruined ones, so it"
                " checks nothing. Check the labels, or name another score."
            )
        if name != ACCURACY and not any(drop > 0 for drop in drops) and min(drops) < 0:
            raise TrtflowError(
                f"the score {name} rises when the outputs are ruined. More must be better: for an"
                " error rate or a loss, return its negative. If more is better already, check the labels."
            )
        return tuple(dict.fromkeys(sees))

    def _half_width(self, name: str, got: Arrays, right: Arrays, reference: float) -> float | None:
        """Of the drop's 95% interval. Both sides are scored on the same random halves of the set.

        Halves vary as a bootstrap's draws do, but repeat no sample, which would upset a ranking.
        """
        count, random, drops = len(self._rows), np.random.default_rng(0), []
        deadline = time.monotonic() + _SECONDS
        for draw in range(_MOST_DRAWS if count >= 4 else 0):
            if draw >= _FEWEST_DRAWS and time.monotonic() > deadline:
                break
            rows = np.sort(random.permutation(count)[: count // 2])
            drops.append(
                self._score_or_nan(name, right, rows) - self._score_or_nan(name, got, rows)
            )
        finite = [drop for drop in drops if math.isfinite(drop)]
        if len(finite) < _FEWEST_DRAWS // 2:
            return None
        # What happened to none of these samples could happen to three in as many others.
        return max(_Z * float(np.std(finite, ddof=1)), 3 * abs(reference) / count)


def _row_of(arrays: Arrays, axes: Mapping[str, int | None], row: int) -> Arrays:
    return {n: arrays[n] if axis is None else arrays[n].take(row, axis) for n, axis in axes.items()}


def _each(function: Callable[[np.ndarray], np.ndarray], array: np.ndarray) -> np.ndarray:
    return stacked([function(row) for row in array]) if array.dtype == object else function(array)
