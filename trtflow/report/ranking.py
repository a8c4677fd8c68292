"""Comparing runs: their order, their ties, and the front of time against error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtflow.artifacts import Timing
from trtflow.result import Result

NOISE_FLOOR = 0.02
"""Two runs of one engine differ by more than the interval within either, so this is the least."""


@dataclass(frozen=True)
class Row:
    """`time` is at the main point: GPU time where all of the group have one, else latency.

    Runs are ranked only within a `group`, which names their device, and their model where
    inputs or outputs differ. Tied runs share a `rank`.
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

    @property
    def error(self) -> float | None:
        return self.result.validation.error if self.result.validation else None

    @property
    def batch(self) -> int | None:
        return self.result.benchmark.main.batch if self.result.benchmark else None

    @property
    def throughput(self) -> float | None:
        return self.result.benchmark.main.throughput if self.result.benchmark else None


def slower(first: Timing, second: Timing, scale: float = 1.0, floor: float = NOISE_FLOOR) -> bool:
    """Whether `first`, times `scale`, is slower than `second` beyond the noise of both."""
    apart = first.ci_low * scale > second.ci_high
    return apart and first.median * scale > second.median * (1 + floor)


def rank(results: Mapping[str, Result], objective: str = "latency") -> list[Row]:
    """Ranked runs first, then those with no time, then failures. A tie goes to the more accurate."""
    rows = [Row(name, result) for name, result in results.items()]
    timed = [row for row in rows if row.result.benchmark and not row.result.error]
    gpus = {_device(row) for row in timed if _gpu_ms(row)}
    groups: dict[str, list[Row]] = {}
    tasks = {_task(row): row.result.model for row in reversed(timed)}
    for row in timed:
        # A CPU baseline stands beside the engines of one GPU; two GPUs never stand together.
        group = next(iter(gpus)) if len(gpus) == 1 else _device(row)
        if len(tasks) > 1 and (model := tasks[_task(row)]):
            group += f", for {Path(model.uri).name} ({model.sha256[:6]})"
        groups.setdefault(group, []).append(row)
    ranked = [row for name, group in groups.items() for row in _rank(name, group, objective)]
    # A tuning trial has not seen the held-out samples; the tuning run itself stands for the winner.
    verified = [r for r in ranked if r.result.status == "verified" and not r.result.is_trial]
    if verified and len(groups) == 1:
        ranked = [replace(row, best=row is verified[0]) for row in ranked]
    names = {row.name for row in ranked}
    rest = [row for row in rows if row.name not in names]
    return ranked + sorted(rest, key=lambda row: row.result.error is not None)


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

    def cost(row: Row) -> float:
        return times[row.name].median * weight(row)

    def error(row: Row) -> float:
        return float("inf") if row.error is None else row.error

    tiers: list[list[Row]] = []
    for row in sorted(rows, key=cost):
        lead = tiers[-1][0] if tiers else None
        if lead and not slower(times[row.name], times[lead.name], weight(row) / weight(lead)):
            tiers[-1].append(row)
        else:
            tiers.append([row])
    ranked: list[Row] = []
    lowest = float("inf")
    for tier in tiers:
        place = len(ranked) + 1
        for row in sorted(tier, key=lambda row: (error(row), cost(row))):
            front, lowest = error(row) < lowest, min(lowest, error(row))
            measure = "GPU time" if on_gpu else "latency"
            ranked.append(
                Row(
                    row.name,
                    row.result,
                    group,
                    times[row.name],
                    measure,
                    place,
                    len(tier) > 1,
                    front,
                )
            )
    return ranked
