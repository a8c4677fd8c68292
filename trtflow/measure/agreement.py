"""Two engines on the same samples."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from trtflow import backends
from trtflow.artifacts import (
    Difference,
    Engine,
    MovedSample,
    OutputError,
    Profile,
    Profiles,
    Range,
    TimePair,
)
from trtflow.config.settings import Machine
from trtflow.measure import timing
from trtflow.measure.detections import counted
from trtflow.measure.errors import Tally
from trtflow.measure.runners import feed, open_engine
from trtflow.measure.scores import Scores
from trtflow.measure.validation import add_outputs
from trtflow.samples.cases import Case, Cases
from trtflow.system import gpu
from trtflow.system.errors import TrtflowError, listed

if TYPE_CHECKING:
    from trtflow.runtime.base import LoadedEngine

_MOST_MOVED, _RANDOM_CALLS = 5, 8
_ROUNDS, _SECONDS = 5, 0.05


def difference(
    old: Engine,
    new: Engine,
    cases: Cases,
    machine: Machine,
    *,
    max_drops: Mapping[str, float | None] | None = None,
    timed: bool = False,
) -> Difference:
    """`old` stands where validation has the model. Both must take the shapes of `cases`."""
    ends = [
        sorted(tensor.name for tensor in (*each.manifest.inputs, *each.manifest.outputs))
        for each in (new, old)
    ]
    if ends[0] != ends[1]:
        raise TrtflowError(
            f"the engines' inputs and outputs differ: {listed(ends[0])} against {listed(ends[1])}."
        )
    devices = [backends.create(each.manifest.backend, machine) for each in (new, old)]
    if not all(backend.can_run for backend in devices):
        gpu.require(machine.device, "comparing engines")
    device = devices[0].device or devices[1].device
    tallies = [Tally(tensor.name) for tensor in cases.model.outputs]
    scores = Scores(cases, max_drops or {}, one_model=False)
    detector = old.manifest.check.detector if old.manifest.check else None
    with ExitStack() as stack:
        with gpu.working(device):
            first, second = (stack.enter_context(open_engine(each, machine)) for each in (old, new))
            for case in _calls(cases):
                right, got = first(feed(first, case)), second(feed(second, case))
                add_outputs(tallies, cases, case, *counted(detector, got, right))
                if max_drops:
                    scores.add(case, got, right)
        with gpu.alone(device):
            times = tuple(_times(first, second, cases)) if timed else ()
    return Difference(
        tuple(map(_difference_in, tallies)),
        len({label for tally in tallies for label in tally.labels}),
        _most_moved(tallies),
        scores.results(),
        times,
    )


def _difference_in(tally: Tally) -> OutputError:
    """Scores near 10 can be in reverse order and yet differ by 1%, so their variation counts too."""
    found = tally.result(by_variation=not tally.is_faint)
    if (share := tally.share_of_variation) > max(found.error, 1):
        return replace(found, error=share, basis="against its variation")
    return found


def _calls(cases: Cases) -> Iterator[Case]:
    """All the real samples, or else random ones at the corners."""
    if cases.data:
        yield from cases.real(once=True)
        return
    corners = cases.profiles.corners()
    draws = itertools.product(range(_RANDOM_CALLS), corners)
    for draw, corner in itertools.islice(draws, max(_RANDOM_CALLS, len(corners))):
        yield cases.generated(corner, draw)


def _most_moved(tallies: list[Tally]) -> tuple[MovedSample, ...]:
    worst: dict[str, MovedSample] = {}
    every = (
        MovedSample(label, tally.name, float(error))
        for tally in tallies
        for label, error in zip(tally.labels, tally.sample_errors(), strict=True)
    )
    for moved in sorted(every, key=lambda each: -each.difference):
        if moved.difference and len(worst) < _MOST_MOVED:
            worst.setdefault(moved.sample, moved)
    return tuple(worst.values())


def _times(old: "LoadedEngine", new: "LoadedEngine", cases: Cases) -> Iterator[TimePair]:
    """In turns, so that a machine that slows down slows both."""
    for corner in cases.profiles.corners():
        calls = [(engine, feed(engine, cases.at(corner))) for engine in (new, old)]
        for engine, inputs in calls:
            engine.warm(inputs)
        rounds = [[timing.main_ms(*call, _SECONDS) for call in calls] for _ in range(_ROUNDS)]
        yield TimePair(corner.shapes, *np.median(rounds, 0).tolist())


def shared_range(one: Profiles, other: Profiles) -> Profiles:
    """The shapes that both take, with opt as near to `one`'s as it can be."""
    shared = []
    for first, second in itertools.product(one, other):
        spans = {span.name: span for span in second.ranges}
        ranges = [_overlap(span, spans.get(span.name)) for span in first.ranges]
        if all(ranges):
            shared.append(Profile(tuple(filter(None, ranges))))
    if not shared:
        raise TrtflowError(
            f"the two engines take no shape in common. One has{one.listing}\nand the other{other.listing}"
        )
    return Profiles(tuple(dict.fromkeys(shared)))


def _overlap(one: Range, other: Range | None) -> Range | None:
    if other is None or len(one.min) != len(other.min):
        return None
    low, high = tuple(map(max, one.min, other.min)), tuple(map(min, one.max, other.max))
    opt = tuple(map(min, map(max, one.opt, low), high))
    both = Range(one.name, low, opt, high, one.is_shape_tensor)
    return both if both.holds(opt) else None
