"""Timing an engine, and the statistics of the times."""

import itertools
import math
import os
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtflow.artifacts import Corner, Layer, Point, Timing
from trtflow.measure.data import Arrays
from trtflow.runtime.base import LoadedEngine

if TYPE_CHECKING:
    from trtflow.runtime.cuda import Stream
    from trtflow.runtime.engine import TensorRTEngine

NOISY = 0.025  # of the median, in trtexec's spirit
_FEWEST_RUNS, _QUEUED = 10, 32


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
    profile = corner.profile
    engine.warm(inputs, profile=profile)
    time_calls(lambda: engine(inputs, profile=profile), warmup)
    on_gpu = {}
    if engine.library.name != "onnxruntime":
        on_gpu = _gpu_figures(engine, inputs, profile, seconds, layers)  # type: ignore[arg-type]
    share = seconds / 2 if on_gpu else seconds
    latency = summarize(time_calls(lambda: engine(inputs, profile=profile), share))
    calls_a_second = _stream_rate(engine, inputs, profile, share) if on_gpu else 1e3 / latency.mean
    main: Timing = on_gpu.get("gpu_ms", latency)  # type: ignore[assignment]
    noisy = max(main.variation, (main.ci_high - main.ci_low) / 2 / main.median) > NOISY
    rate = round(calls_a_second * batch, 2)
    return Point(profile, corner.name, corner.shapes, batch, latency, rate, noisy=noisy, **on_gpu)  # type: ignore[arg-type]


def _gpu_figures(
    engine: "TensorRTEngine", inputs: Arrays, profile: int, seconds: float, layers: bool
) -> dict[str, object]:
    with engine.slot(inputs, profile) as slot:
        stream = slot.stream
        return {
            "gpu_ms": summarize(time_on_gpu(stream, lambda: slot.launch(stream), seconds)),
            "copy_in_ms": summarize(
                time_on_gpu(stream, lambda: slot.send(stream, 0, slot.in_size), 0.02)
            ),
            "copy_out_ms": summarize(time_on_gpu(stream, lambda: slot.land(stream), 0.02)),
            "cuda_graph": slot.graph is not None,
            "device_memory_bytes": slot.device_bytes
            + (engine.manifest.bytes if engine.manifest else 0),
            "layers": _layers(engine, inputs, profile) if layers else None,
        }


def _layers(engine: "TensorRTEngine", inputs: Arrays, profile: int) -> tuple[Layer, ...]:
    return tuple(sorted(engine.time_layers(inputs, profile=profile), key=lambda layer: -layer.ms))


def _stream_rate(engine: LoadedEngine, inputs: Arrays, profile: int, seconds: float) -> float:
    """Calls a second through `map`, copies included."""
    engine.warm(inputs, profile=profile, callers=3)
    outputs = engine.map(itertools.repeat(inputs), profile=profile)
    time_calls(lambda: next(outputs), 0)
    times = time_calls(lambda: next(outputs), seconds)
    return len(times) * 1e3 / sum(times)


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()} ({os.cpu_count()} cores)"
    return f"{platform.processor() or platform.machine()} ({os.cpu_count()} cores)"
