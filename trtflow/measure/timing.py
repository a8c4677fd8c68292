"""Timing an engine, and the statistics of the times."""

import functools
import itertools
import math
import os
import platform
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from trtflow.artifacts import CORNERS, Corner, Layer, Load, Point, Profiles, Timing, spell_shapes
from trtflow.graph.profiles import shapes_within
from trtflow.runtime.base import LoadedEngine
from trtflow.samples.records import Arrays

if TYPE_CHECKING:
    from trtflow.runtime.cuda import Stream
    from trtflow.runtime.slot import Slot

NOISY = 0.025  # of the median, in trtexec's spirit
_FEWEST_RUNS, _QUEUED = 10, 32


@runtime_checkable
class GpuTimed(Protocol):
    def slot(self, inputs: Any, profile: int | None) -> AbstractContextManager["Slot"]: ...


def summarize(times: Sequence[float]) -> Timing:
    """Neighbouring runs are alike, so the interval comes from the medians of ten stretches."""
    ms = np.asarray(times)
    median, p90, p95, p99 = np.percentile(ms, (50, 90, 95, 99)).tolist()
    stretches = sorted(float(np.median(part)) for part in np.array_split(ms, min(10, len(ms))))
    # Of ten, the second and the ninth hold the true median between them 98% of the time.
    inner = stretches[1:-1] or stretches
    low, high = min(inner[0], median), max(inner[-1], median)
    quartiles = np.percentile(ms, (25, 75))
    variation = float(quartiles[1] - quartiles[0]) / 1.349 / median if median else 0.0
    figures = (median, ms.mean(), ms.min(), ms.max(), p90, p95, p99, low, high, variation)
    fields: list[Any] = [round(float(figure), 6) for figure in figures]
    return Timing(*fields, len(ms))  # type: ignore[call-arg]


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < _FEWEST_RUNS:
        call()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def time_on_gpu(stream: "Stream", enqueue: Callable[[], object], seconds: float) -> list[float]:
    """By CUDA events. Runs are queued back to back, so the GPU never waits for Python."""
    from trtflow.runtime.cuda import Event

    events = [Event(timing=True) for _ in range(_QUEUED + 1)]
    times: list[float] = []
    end = time.perf_counter() + seconds
    try:
        count = 2
        while time.perf_counter() < end or len(times) < _FEWEST_RUNS:
            enqueue()  # untimed: it keeps the GPU busy while the first timed one is queued
            stream.record(events[0])
            for event in events[1 : count + 1]:
                enqueue()
                stream.record(event)
            stream.synchronize()
            times += [
                after.ms_since(before) for before, after in itertools.pairwise(events[: count + 1])
            ]
            count = min(max(math.ceil(seconds * 1e3 / 4 / max(times[-1], 1e-3)), 2), _QUEUED)
    finally:
        for event in events:
            event.close()
    return times


def shapes_to_time(engine: LoadedEngine, at: tuple[str, ...], asked: Sequence[str]) -> list[Corner]:
    """Each distinct shape once, under the profile that a call would take."""
    profiles = Profiles(engine.profiles)
    known = profiles.corners(CORNERS if asked else at)
    corners: dict[str, Corner] = {}
    for shapes in shapes_within(profiles, asked) or [corner.shapes for corner in known]:
        name = next(
            (corner.name for corner in known if corner.shapes == shapes), f"shape{len(corners)}"
        )
        profile = engine.profile_for(tuple(shapes[tensor.name] for tensor in engine.inputs))
        corners[spell_shapes(shapes)] = Corner(profile, name, shapes)
    return list(corners.values())


def main_ms(engine: LoadedEngine, inputs: Arrays, seconds: float) -> float:
    """The median GPU time of an engine that has one, else its latency."""
    if not isinstance(engine, GpuTimed):
        return float(np.median(time_calls(lambda: engine(inputs), seconds)))
    with engine.slot(inputs, None) as slot:
        return float(np.median(time_on_gpu(slot.stream, lambda: slot.launch(slot.stream), seconds)))


def time_point(
    engine: LoadedEngine,
    corner: Corner,
    inputs: Arrays,
    batch: int,
    *,
    warmup: float,
    seconds: float,
    layers: bool,
) -> Point:
    time_calls(lambda: engine(inputs), warmup)
    figures: dict[str, Any] = {}
    if isinstance(engine, GpuTimed):
        figures = _gpu_figures(
            engine, inputs, seconds, engine.manifest.bytes if engine.manifest else 0
        )
        seconds /= 2
    latency = summarize(time_calls(lambda: engine(inputs), seconds))
    calls_a_second = _stream_rate(engine, inputs, seconds) if figures else 1e3 / latency.mean
    if layers or engine.is_partitioned:
        found: list[Layer] = engine.time_layers(inputs)
        figures["layers"] = tuple(sorted(found, key=lambda layer: -layer.ms)) or None
    main = figures.get("gpu_ms", latency)
    noisy = max(main.variation, (main.ci_high - main.ci_low) / 2 / main.median) > NOISY
    rate = round(calls_a_second * batch, 2)
    return Point(
        corner.profile, corner.name, corner.shapes, batch, latency, rate, noisy=noisy, **figures
    )


def _gpu_figures(engine: GpuTimed, inputs: Arrays, seconds: float, weights: int) -> dict[str, Any]:
    with engine.slot(inputs, None) as slot:
        stream = slot.stream
        return {
            "gpu_ms": summarize(time_on_gpu(stream, lambda: slot.launch(stream), seconds)),
            "copy_in_ms": summarize(
                time_on_gpu(stream, lambda: slot.send(stream, 0, slot.in_size), 0.01)
            ),
            "copy_out_ms": summarize(time_on_gpu(stream, lambda: slot.land(stream), 0.01)),
            "cuda_graph": slot.graph is not None,
            "device_memory_bytes": slot.device_bytes + weights,
        }


def _stream_rate(engine: LoadedEngine, inputs: Arrays, seconds: float) -> float:
    """Calls a second through `map`, copies included."""
    engine.warm(inputs, callers=3)
    outputs = engine.map(itertools.repeat(inputs))
    time_calls(lambda: next(outputs), 0)
    times = time_calls(lambda: next(outputs), seconds)
    return len(times) * 1e3 / sum(times)


def time_callers(
    calls: Sequence[Callable[[], object]], seconds: float
) -> tuple[float, list[float]]:
    """Each in a thread of its own, over and over. Gives the calls a second, and every call's ms."""
    began: list[float] = []
    start = threading.Barrier(len(calls), lambda: began.append(time.perf_counter()))

    def keep_calling(call: Callable[[], object]) -> list[float]:
        start.wait()
        return time_calls(call, began[0] + seconds - time.perf_counter())

    with ThreadPoolExecutor(len(calls)) as pool:
        times = [ms for each in pool.map(keep_calling, calls) for ms in each]
        return len(times) / (time.perf_counter() - began[0]), times


def time_load(
    engine: LoadedEngine, inputs: Arrays, batch: int, callers: int, *, warmup: float, seconds: float
) -> Load:
    own = ({name: array.copy() for name, array in inputs.items()} for _ in range(callers))
    calls = [functools.partial(engine, each) for each in own]
    time_callers(calls, warmup)
    rate, times = time_callers(calls, seconds)
    shapes = {name: array.shape for name, array in inputs.items()}
    return Load(callers, shapes, round(rate * batch, 2), summarize(times))


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()} ({os.cpu_count()} cores)"
    return f"{platform.processor() or platform.machine()} ({os.cpu_count()} cores)"
