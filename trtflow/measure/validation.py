"""Running every case through an engine and its reference, and adding up the verdict."""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from trtflow.artifacts import CaseRecord, Context, OutputError, Score, Shape, spell_shapes
from trtflow.graph.cached import facts_of
from trtflow.measure.budget import Budget
from trtflow.measure.coverage import Coverage
from trtflow.measure.detections import counted
from trtflow.measure.errors import Tally
from trtflow.measure.reference import Reference
from trtflow.measure.scores import Scores
from trtflow.measure.scoring import Scoring
from trtflow.samples.cases import Case, Cases, output_axis
from trtflow.samples.records import Arrays
from trtflow.system.errors import CannotRun

Runner = Callable[[Case], Iterable[Arrays]]
"""Gives a case's outputs once for each way in which the engine can compute them."""
_Kind = tuple[int, tuple[tuple[str, Shape], ...], bool]
"""Of calls: their profile, their shapes, and whether they are generated."""
_AHEAD = 2  # references that are computed while the engine compiles and runs


@dataclass(frozen=True)
class Findings:
    outputs: tuple[OutputError, ...]
    cases: tuple[CaseRecord, ...]
    unchecked: tuple[str, ...]
    unexercised: dict[str, str]
    used_expected: bool
    metric: float | None
    scores: tuple[Score, ...]

    @property
    def error(self) -> float:
        return max((output.error for output in self.outputs), default=0.0)


def planned(cases: Cases, sizes: Sequence[dict[str, Shape]], context: Context) -> Iterator[Case]:
    """The calls that are known before any has run."""
    special_sizes = facts_of(cases.model.path, context).special_sizes
    return itertools.chain(cases, cases.between(special_sizes), cases.at_sizes(sizes))


class Comparison:
    def __init__(
        self, cases: Cases, reference: Reference, run: Runner, budget: Budget, context: Context
    ) -> None:
        self._cases, self._reference, self._run = cases, reference, run
        self._budget, self._context = budget, context
        self._labelled = facts_of(cases.model.path, context).labelled_outputs
        self._tallies = self._new_tallies()
        self._coverage = Coverage(cases, self._tallies, budget.waived, context)
        function = budget.function
        self._scoring = Scoring(budget, function, bool(cases.data)) if function else None
        self._scores = Scores(cases, budget.max_drops)
        self._worst: dict[str, tuple[float, Case]] = {}
        self._calls: Counter[_Kind] = Counter()
        self._samples: defaultdict[tuple[str, _Kind], list[int]] = defaultdict(list)
        self._fingerprints: set[int] = set()
        self._unchecked: list[str] = []
        self._used_expected = False

    def _new_tallies(self) -> dict[str, Tally]:
        names = [tensor.name for tensor in self._cases.model.outputs]
        return {name: Tally(name, has_labels=name in self._labelled) for name in names}

    def findings(self, largest_float: float, sizes: Sequence[dict[str, Shape]] = ()) -> Findings:
        """`largest_float` limits the inputs that are generated to reach what the others did not."""
        self._add_all(planned(self._cases, sizes, self._context), _AHEAD)
        self._add_all(self._coverage.further_cases(largest_float), 0)
        scores, vouched = self._scores.results(), set()
        if self._budget.metric_decides and self._cases.data:
            vouched = self._scores.vouched_for | (
                self._scoring.vouched_for() if self._scoring else set()
            )
        vouched -= self._budget.tolerances.keys()
        outputs = tuple(self._result(name, name in vouched) for name in self._tallies)
        # A wrong engine is reported as such, before any fault of the samples or of the metric.
        is_wrong = any(map(self._budget.breach, outputs))
        unexercised = {} if is_wrong or not self._calls else self._coverage.unexercised()
        return Findings(
            outputs,
            tuple(
                CaseRecord(kind[0], self._corner_name(kind), dict(kind[1]), kind[2], count)
                for kind, count in self._calls.items()
            ),
            tuple(dict.fromkeys(self._unchecked)),
            unexercised,
            self._used_expected,
            self._scoring.mean() if self._scoring else None,
            scores,
        )

    def call_with(self, output: OutputError) -> Case | None:
        """The call that holds this output's worst sample, or else that was worst as a whole."""
        worst = self._worst.get(output.name, (0, None))[1]
        if worst and output.worst_sample in worst.rows:
            return worst
        every = planned(self._cases, (), self._context)
        return next((case for case in every if output.worst_sample in case.rows), worst)

    def _corner_name(self, kind: _Kind) -> str | None:
        corners = (each for each in self._cases.profiles.corners() if each.profile == kind[0])
        return next((each.name for each in corners if each.shapes == dict(kind[1])), None)

    def _add_all(self, cases: Iterable[Case], ahead: int) -> None:
        pool = ThreadPoolExecutor(1)
        try:
            waiting: deque[tuple[Case, Future[tuple[Case, Arrays | None]]]] = deque()
            for case in cases:
                waiting.append((case, pool.submit(self._reference, case)))
                if len(waiting) > ahead:
                    self._add_or_blame(*waiting.popleft())
            for each in waiting:
                self._add_or_blame(*each)
        finally:
            pool.shutdown(cancel_futures=True)

    def _add_or_blame(self, case: Case, pending: "Future[tuple[Case, Arrays | None]]") -> None:
        """Where the model refuses the inputs too, its error names the sample and the remedy."""
        try:
            self._add(case, pending)
        except CannotRun:
            pending.result()
            raise

    def _add(self, case: Case, pending: "Future[tuple[Case, Arrays | None]]") -> None:
        self._context.progress(f"call {self._calls.total() + 1}")
        if case.optional:  # the engine never sees inputs that the model refuses
            case, right = pending.result()
            if right is None:
                return
        kind = (case.profile, tuple(case.shapes.items()), case.generated)
        distinct, answers = self._distinct_rows(case), []
        for got in self._run(case):
            _, right = pending.result()
            if right is None:
                self._unchecked.append(spell_shapes(case.shapes))
                return
            answers.append(got)
            before = {name: len(tally.labels) for name, tally in self._tallies.items()}
            settled = self._settled(case, got, right)
            sides = counted(self._budget.detector, got, settled)
            add_outputs(self._tallies.values(), self._cases, case, *sides, distinct)
            self._note_worst(case, *sides)
            for name, tally in self._tallies.items():
                self._samples[name, kind] += range(before[name], len(tally.labels))
            distinct = [False] * len(distinct)
        self._score(case, answers, pending.result()[1] or {})
        model_runs = not (case.expected and self._reference.refusal)
        self._coverage.note(case, pending.result()[1] or {}, model_runs=model_runs)
        self._used_expected |= bool(case.expected)
        self._calls[kind] += 1

    def _score(self, case: Case, answers: Sequence[Arrays], right: Arrays) -> None:
        """Of the ways in which the engine computes a call, the metric and the scores get the worst."""
        if not (self._scoring or self._budget.max_drops):
            return
        got = max(answers, key=lambda each: max(_plain_error(each[n], right[n]) for n in right))
        if self._scoring:
            self._scoring.add(case, got, right)
        if self._budget.max_drops:
            self._scores.add(case, got, right)

    def _note_worst(self, case: Case, got: Arrays, right: Arrays) -> None:
        for name in right:
            error = _plain_error(got[name], right[name])
            if name not in self._worst or error > self._worst[name][0]:
                self._worst[name] = (error, case)

    def _distinct_rows(self, case: Case) -> list[bool]:
        """Which samples have not been seen before, at any size."""
        count, axes = len(case.rows) or 1, self._cases.axes
        if case.borrowed:
            return [False] * count
        split = {name for name in axes if case.inputs[name].shape[axes[name]] == count}
        shared = hash(tuple(a.tobytes() for name, a in case.inputs.items() if name not in split))
        distinct = []
        for row in range(count):
            own = (
                case.inputs[name].take(row, axes[name]).tobytes() for name in axes if name in split
            )
            fingerprint = hash((shared, *own))
            distinct.append(fingerprint not in self._fingerprints)
            self._fingerprints.add(fingerprint)
        return distinct

    def _settled(self, case: Case, got: Arrays, right: Arrays) -> Arrays:
        """The reference, with near ties settled the engine's way where that is needed to pass."""

        def passes() -> bool:
            tallies = self._new_tallies().values()
            add_outputs(tallies, self._cases, case, *counted(self._budget.detector, got, right))
            return not any(self._budget.breach(t.result(by_variation=False)) for t in tallies)

        if not self._reference.has_decisions or passes():
            return right
        answers = self._reference.alternatives(self._cases, case, got, self._budget.tie_margin)
        own = next(answers, None)
        for other in answers if own else ():
            assert own is not None
            right = {
                name: _nearest(
                    got[name],
                    value,
                    own.outputs[name],
                    other.outputs[name],
                    other.is_bound and (value.dtype.kind in "iu" or name in self._labelled),
                )
                for name, value in right.items()
            }
            if passes():
                break
        return right

    def _result(self, name: str, by_metric: bool) -> OutputError:
        tally, by_variation = self._tallies[name], not self._coverage.is_faint(name)
        result = tally.result(by_metric=by_metric, by_variation=by_variation)
        if by_metric and not result.problem:
            for problem, sample in self._hidden_from_metric(name):
                return replace(result, problem=problem, worst_sample=tally.labels[sample])
        return result

    def _hidden_from_metric(self, name: str) -> Iterator[tuple[str, int]]:
        """A mean over the real samples can't see a fault at one corner, or on generated inputs.

        There, the usual error may be three times what the metric accepts in most real samples.
        """
        tally = self._tallies[name]
        errors = tally.sample_errors()
        groups = {kind: rows for (of, kind), rows in self._samples.items() if of == name and rows}
        real = [row for kind, rows in groups.items() if not kind[2] for row in rows]
        accepted = 3 * float(np.percentile(errors[real], 90)) if real else 0.0
        limit = min(max(accepted, self._budget.tolerance_of(name)), 0.9)
        for kind, rows in groups.items():
            # One label of a few can differ by chance.
            is_few = tally.is_discrete and tally.values_a_sample * len(rows) < 4
            usual = float(np.median(errors[rows]))
            if usual > limit and (kind[2] or self._corner_name(kind)) and not is_few:
                shapes = spell_shapes(dict(kind[1]))
                yield f"a usual error of {usual:.3g} at {shapes}, over {limit:.3g}", rows[0]


def add_outputs(
    tallies: Iterable[Tally],
    cases: Cases,
    case: Case,
    got: Arrays,
    right: Arrays,
    distinct: list[bool] | None = None,
) -> None:
    for tally, tensor in zip(tallies, cases.model.outputs, strict=True):
        axis = output_axis(cases.inputs, tensor, right[tensor.name].shape, len(case.rows))
        labels = case.rows or ("an empty batch",)
        tally.add(got[tensor.name], right[tensor.name], axis, labels, distinct)


def _plain_error(got: np.ndarray, right: np.ndarray) -> float:
    """Of a call, from some of its values."""
    if got.shape != right.shape:
        return math.inf
    step = got.size // 2**14 * 2 + 1
    one, other = (np.asarray(array.flat[::step], np.float64) for array in (got, right))
    finite = np.isfinite(other)
    with np.errstate(all="ignore"):
        error = np.linalg.norm((one - other)[finite]) / (np.linalg.norm(other[finite]) or 1)
    return math.inf if math.isnan(error) else float(error)


def _nearest(
    got: np.ndarray, right: np.ndarray, own: np.ndarray, other: np.ndarray, is_bound: bool
) -> np.ndarray:
    """Value by value, whichever of two right answers is nearer to `got`."""
    if not got.shape == right.shape == other.shape:
        return other if other.shape == got.shape else right
    if own.shape == other.shape:
        changed = own != other  # elsewhere, the data's own expected outputs still count
        if is_bound:
            other = got.clip(np.minimum(own, other), np.maximum(own, other)).astype(other.dtype)
        other = np.where(changed, other, right)
    wide = np.asarray(got, np.float64)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(wide - other) < np.abs(wide - right), other, right)
