"""Comparing runs: their order, their ties, and the front of time against error."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from trtflow.artifacts import Timing
from trtflow.records.result import SWEEP_FILE, Failure, Result

T = TypeVar("T")
NOISE_FLOOR = 0.02
"""Two runs of one engine differ by more than the interval within either, so this is the least."""


@dataclass(frozen=True)
class Row:
    """`time` is at the main point: GPU time where all of the group have one, else latency.

    Runs are ranked only within a `group`, which names their device, their model where
    inputs or outputs differ, and what they are to be registered as where that differs.
    Tied runs share a `rank`.
    """

    name: str
    result: Result
    group: str = ""
    time: Timing | None = None
    measure: str = ""
    rank: int | None = None
    tied: bool = False
    pareto: bool = False
    best: bool = False
    verdict: str = ""
    """A search's, where the status does not say it all."""

    @property
    def error(self) -> float | None:
        return self.result.validation.error if self.result.validation else None

    @property
    def batch(self) -> int | None:
        return self.result.benchmark.main.batch if self.result.benchmark else None

    @property
    def throughput(self) -> float | None:
        return self.result.benchmark.main.throughput if self.result.benchmark else None


@dataclass(frozen=True)
class Search:
    """What a tuning run's page says besides its trials."""

    question: Mapping[str, str] = field(default_factory=dict)
    winner: Mapping[str, str] = field(default_factory=dict)
    on_best: Sequence[str] = ()
    """Lines under the winner's name."""
    failure: Failure | None = None


def slower(first: Timing, second: Timing, scale: float = 1.0, floor: float = NOISE_FLOOR) -> bool:
    """Whether `first`, times `scale`, is slower than `second` beyond the noise of both."""
    apart = first.ci_low * scale > second.ci_high
    return apart and first.median * scale > second.median * (1 + floor)


def tiers(
    items: Sequence[T], time: Callable[[T], Timing], weight: Callable[[T], float] = lambda _: 1
) -> list[list[T]]:
    """Fastest first. Those that are not `slower` than the first of a tier are tied with it."""
    found: list[list[T]] = []
    for item in sorted(items, key=lambda item: time(item).median * weight(item)):
        lead = found[-1][0] if found else None
        if lead is not None and not slower(time(item), time(lead), weight(item) / weight(lead)):
            found[-1].append(item)
        else:
            found.append([item])
    return found


def rank(results: Mapping[str, Result], objective: str = "latency") -> list[Row]:
    """Ranked runs first, then those with no time, then failures. A tie goes to the more accurate."""
    rows = [Row(name, result) for name, result in results.items()]
    timed = [row for row in rows if row.result.benchmark and not row.result.error]
    gpus = {_device(row) for row in timed if _gpu_ms(row)}
    groups: dict[str, list[Row]] = {}
    tasks = {_task(row): row.result.model for row in reversed(timed)}
    registered = {_registered_as(row) for row in timed}
    for row in timed:
        # A CPU baseline stands beside the engines of one GPU; two GPUs never stand together.
        group = next(iter(gpus)) if len(gpus) == 1 else _device(row)
        if len(tasks) > 1 and (model := tasks[_task(row)]):
            group += f", for {Path(model.uri).name} ({model.sha256[:6]})"
        if len(registered) > 1:
            group += f", as {_registered_as(row) or 'no name'}"
        groups.setdefault(group, []).append(row)
    ranked = [row for name, group in groups.items() for row in _rank(name, group, objective)]
    # A tuning trial has not seen the held-out samples; the tuning run itself stands for the winner.
    verified = [r for r in ranked if r.result.status == "verified" and not r.result.is_trial]
    best = set()
    for name in registered:
        is_one_group = len({row.group for row in ranked if _registered_as(row) == name}) == 1
        if is_one_group and (own := [row for row in verified if _registered_as(row) == name]):
            best.add(own[0].name)
    best -= _of_mixed_sweeps(rows)
    ranked = [replace(row, best=row.name in best) for row in ranked]
    names = {row.name for row in ranked}
    rest = [row for row in rows if row.name not in names]
    return ranked + sorted(rest, key=lambda row: row.result.error is not None)


def written_files(results: Iterable[Result]) -> set[str]:
    """Those that some run wrote to, such as a timing cache. They may change."""
    return {path for result in results for path, sha256 in result.files.items() if sha256 is None}


def first_mixed(results: Sequence[Result]) -> str | None:
    """A file or folder that two variants read in the same way, and found different."""
    seen: dict[str, str] = {}
    written = written_files(results)
    for result in results:
        if not (model := result.model):
            continue
        config, how = result.config, model.preprocessing
        read = [(model.uri, model.sha256, (how, config.get("pytorch")) if model.is_derived else ())]
        if data := result.data:
            read.append((data.uri, data.sha256, (how, config["seed"]) if how else ()))
        read += [
            (path, sha256, ())
            for path, sha256 in result.files.items()
            if sha256 and path not in written
        ]
        for uri, sha256, way in read:
            if seen.setdefault(repr((uri, way)), sha256) != sha256 and Path(uri).exists():
                return uri
    return None


def _of_mixed_sweeps(rows: Iterable[Row]) -> set[str]:
    sweeps: dict[Path, list[Row]] = {}
    for row in rows:
        sweeps.setdefault(row.result.folder.parent, []).append(row)
    return {
        row.name
        for folder, own in sweeps.items()
        if (folder / SWEEP_FILE).exists() and first_mixed([row.result for row in own])
        for row in own
    }


def rank_by_score(results: Mapping[str, Result], scores: Mapping[str, Timing]) -> list[Row]:
    """A search's trials, by the times that decided it. Those that missed the budget have no rank."""
    rows = [Row(name, result) for name, result in results.items()]
    timed = [
        replace(row, group=_device(row), time=scores[row.name], measure="time")
        for row in rows
        if row.name in scores
    ]
    passed = [row for row in timed if not row.result.error]
    missed = sorted(
        (row for row in timed if row.result.error), key=lambda row: scores[row.name].median
    )
    ranked = _in_order(passed, scores, "time", lambda _: 1)
    return ranked + missed + [row for row in rows if row.name not in scores]


def _registered_as(row: Row) -> str:
    """Only for the variants of a sweep, which are in numbered folders."""
    is_variant = row.result.folder.name.isdecimal()
    return str(row.result.config.get("register") or "") if is_variant else ""


def _task(row: Row) -> object:
    return row.result.model and row.result.model.interface


def _device(row: Row) -> str:
    return row.result.benchmark.device if row.result.benchmark else ""


def _gpu_ms(row: Row) -> Timing | None:
    return row.result.benchmark.main.gpu_ms if row.result.benchmark else None


def _rank(group: str, rows: Sequence[Row], objective: str) -> list[Row]:
    on_gpu = all(map(_gpu_ms, rows))
    times = {
        row.name: (on_gpu and _gpu_ms(row)) or row.result.benchmark.main.latency_ms
        for row in rows
        if row.result.benchmark
    }

    def weight(row: Row) -> float:
        return 1 / max(row.batch or 1, 1) if objective == "throughput" else 1

    grouped = [replace(row, group=group) for row in rows]
    return _in_order(grouped, times, "GPU time" if on_gpu else "latency", weight)


def _in_order(
    rows: Sequence[Row], times: Mapping[str, Timing], measure: str, weight: Callable[[Row], float]
) -> list[Row]:
    def cost(row: Row) -> float:
        return times[row.name].median * weight(row)

    def error(row: Row) -> float:
        return float("inf") if row.error is None else row.error

    ranked: list[Row] = []
    lowest = float("inf")
    for tier in tiers(rows, lambda row: times[row.name], weight):
        place = len(ranked) + 1
        for row in sorted(tier, key=lambda row: (error(row), cost(row))):
            front, lowest = error(row) < lowest, min(lowest, error(row))
            ranked.append(
                replace(
                    row,
                    time=times[row.name],
                    measure=measure,
                    rank=place,
                    tied=len(tier) > 1,
                    pareto=front,
                )
            )
    return ranked
