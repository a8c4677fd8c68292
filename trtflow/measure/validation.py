"""Running every case through an engine and its reference, and adding up the verdict."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from trtflow.artifacts import CaseRecord, Context, OutputError, spell_shapes
from trtflow.flow.errors import TrtflowError
from trtflow.measure.cases import Case, Cases, output_axis
from trtflow.measure.data import Arrays
from trtflow.measure.errors import Tally, closest
from trtflow.measure.reference import Reference

Metric = Callable[[Arrays, Arrays], float]
Runner = Callable[[Case], Iterable[Arrays]]
"""Gives a case's outputs once for each way in which the engine can compute them."""


@dataclass(frozen=True)
class Findings:
    outputs: tuple[OutputError, ...]
    cases: tuple[CaseRecord, ...]
    unchecked: tuple[str, ...]
    used_expected: bool
    metric: float | None

    @property
    def error(self) -> float:
        return max((output.error for output in self.outputs), default=0.0)


def compare(
    cases: Cases,
    reference: Reference,
    run: Runner,
    tolerance: float,
    metric: Metric | None,
    context: Context,
) -> Findings:
    tallies = {tensor.name: Tally(tensor.name) for tensor in cases.model.outputs}
    calls: Counter[tuple[int, tuple[tuple[str, tuple[int, ...]], ...], bool]] = Counter()
    unchecked, used_expected = [], False
    scores: dict[bool, list[tuple[float, int]]] = {False: [], True: []}
    has_numbers: dict[bool, bool] = {}  # for real and for generated cases
    for case, pending in _with_references(cases, reference):
        context.progress(f"call {calls.total() + 1}")
        for got in run(case):
            right = pending.result()
            if right is None:
                unchecked.append(spell_shapes(case.shapes))
                break
            has_numbers[case.generated] = has_numbers.get(case.generated) or not _is_all_nan(right)
            right = _nearest(cases, case, got, right, reference, tolerance)
            add_outputs(tallies.values(), cases, case, got, right)
            if metric and all(got[name].shape == value.shape for name, value in right.items()):
                scores[case.generated].append((float(metric(got, right)), len(case.rows)))
        else:
            used_expected |= bool(case.expected)
            calls[case.profile, tuple(case.shapes.items()), case.generated] += 1
    if not has_numbers.get(False, has_numbers.get(True, True)):
        raise TrtflowError(
            "the model itself gives only NaN on these samples, so they check nothing. Give others:  data=FILE"
        )
    corners = {(c.profile, frozenset(c.shapes.items())): c.name for c in cases.profiles.corners()}
    records = tuple(
        CaseRecord(
            profile, corners.get((profile, frozenset(shapes))), dict(shapes), generated, count
        )
        for (profile, shapes, generated), count in calls.items()
    )
    values = scores[False] or scores[True]  # a task's metric means little on noise
    mean = (
        float(np.average([v for v, _ in values], weights=[n or 1 for _, n in values]))
        if values
        else None
    )
    outputs = tuple(tally.result() for tally in tallies.values())
    return Findings(outputs, records, tuple(dict.fromkeys(unchecked)), used_expected, mean)


def _is_all_nan(outputs: Arrays) -> bool:
    return all(array.size and (array != array).all() for array in outputs.values())


def _with_references(
    cases: Cases, reference: Reference
) -> Iterator[tuple[Case, "Future[Arrays | None]"]]:
    """References are computed a few cases ahead, while the engine compiles and runs."""
    pool = ThreadPoolExecutor(1)
    try:
        ahead: deque[tuple[Case, Future[Arrays | None]]] = deque()
        for case in cases:
            ahead.append((case, pool.submit(reference, case)))
            if len(ahead) > 2:
                yield ahead.popleft()
        yield from ahead
    finally:
        pool.shutdown(cancel_futures=True)


def add_outputs(
    tallies: Iterable[Tally], cases: Cases, case: Case, got: Arrays, right: Arrays
) -> None:
    for tally, tensor in zip(tallies, cases.model.outputs, strict=True):
        axis = output_axis(cases.inputs, tensor, right[tensor.name].shape, len(case.rows))
        labels: Sequence[str] = case.rows or ("an empty batch",)
        tally.add(got[tensor.name], right[tensor.name], axis, labels)


def _nearest(
    cases: Cases, case: Case, got: Arrays, right: Arrays, reference: Reference, tolerance: float
) -> Arrays:
    """The reference, with near ties settled the engine's way where that is needed to pass."""

    def passes() -> bool:
        tallies = [Tally(tensor.name) for tensor in cases.model.outputs]
        add_outputs(tallies, cases, case, got, right)
        return all(tally.result().error <= tolerance for tally in tallies)

    if not reference.has_choices or passes():
        return right
    answers = reference.alternatives(case, got, 2 * tolerance)
    own = next(answers, {})
    for other in answers:
        # Only what a tie changes is open to another answer: the data's own outputs still count.
        right = {
            name: closest(got[name], value, _changed(own[name], other[name], value))
            for name, value in right.items()
        }
        if passes():
            break
    return right


def _changed(own: np.ndarray, other: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (
        np.where(own == other, right, other) if own.shape == other.shape == right.shape else other
    )
