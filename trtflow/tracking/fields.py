"""A result as MLflow's params, metrics and tags."""

import json
import math
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trtflow.artifacts import Point
from trtflow.records.result import Result

T = TypeVar("T")
NOTE = "mlflow.note.content"
STATUS, ENGINE = "trtflow.status", "trtflow.engine.sha256"
_MOST_FAILURES = 10
_LONGEST_KEY, _LONGEST_VALUE = 240, 6000


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _keyed(items: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Under keys that MLflow takes. Tensor names that then look alike are numbered."""
    keyed: dict[str, T] = {}
    for name, value in items:
        key = base = re.sub(r"[^\w.\- ]", "_", name)[:_LONGEST_KEY]
        number = 1
        while key in keyed:
            number += 1
            key = f"{base}_{number}"
        keyed[key] = value
    return keyed


def params(config: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
        for key, value in _keyed(flatten(config)).items()
    }


def run_params(result: Result) -> dict[str, str]:
    """The settings, and under `recipe` those that the engine was built with in their place."""
    asked = dict(flatten(result.config))
    built = {k: v for k, v in flatten(result.recipe or {}) if asked.get(k) != v}
    return params(result.config | {"recipe": built})


def metrics(result: Result) -> dict[str, float]:
    found = _keyed(_metrics(result))
    return {
        key: value for key, value in found.items() if value is not None and math.isfinite(value)
    }


def _metrics(result: Result) -> Iterator[tuple[str, Any]]:
    yield "seconds", result.seconds
    yield from ((f"seconds.{stage.name}", stage.seconds) for stage in result.stages)
    if result.engine:
        yield "engine.bytes", result.engine.bytes
    if conversion := result.conversion:
        yield from flatten({"weights": conversion.weights, "arithmetic": conversion.arithmetic})
    if result.optimization:
        yield from flatten({"rewrites": result.optimization.rewrites})
    if validation := result.validation:
        yield "validation.error", validation.error
        yield "validation.metric", validation.metric_value
        for output in validation.outputs:
            for figure in ("error", "relative_l2", "max_abs", "cosine"):
                yield f"validation.{output.name}.{figure}", getattr(output, figure)
    compared = result.validation or result.difference
    for score in compared.scores if compared else ():
        figures = {"value": score.value, "reference": score.reference, "drop": score.drop}
        figures |= dict(zip(("drop_low", "drop_high"), score.interval or (), strict=False))
        yield from flatten(figures, f"score.{score.name}.")
    if difference := result.difference:
        yield from ((f"difference.{output.name}", output.error) for output in difference.outputs)
    if benchmark := result.benchmark:
        yield from _point(benchmark.main, "")
        for point in benchmark.points:
            yield from _point(point, f"profile{point.profile}.{point.corner}.")
        for load in benchmark.loads:
            yield f"callers{load.callers}.throughput", load.throughput
            yield from flatten(vars(load.latency_ms), f"callers{load.callers}.latency_ms.")
    yield from result.metrics.items()


def _point(point: Point, prefix: str) -> Iterator[tuple[str, Any]]:
    yield f"{prefix}throughput", point.throughput
    yield f"{prefix}device_memory_bytes", point.device_memory_bytes
    for name in ("gpu_ms", "latency_ms", "copy_in_ms", "copy_out_ms"):
        if timing := getattr(point, name):
            figures = vars(timing) if prefix else {"median": timing.median}
            yield from flatten(figures, f"{prefix}{name}.")


def _verbatim(text: str) -> str:
    """MLflow shows a run's note as Markdown. In an indented block, text stays text."""
    return textwrap.indent(text, "    ", lambda line: True)


def sweep_tags(results: Mapping[str, Result], best: Collection[Path]) -> dict[str, str]:
    """What a sweep's own run says of its variants."""
    winners = {n: r.mlflow for n, r in results.items() if r.folder in best and r.mlflow}
    failures = [f"{n}: {str(r.error).splitlines()[0][:200]}" for n, r in results.items() if r.error]
    parts = [
        f"The best engine is in [this run]({run.page}):\n\n{_verbatim(name)}"
        for name, run in winners.items()
    ]
    if failures:
        listing = _verbatim("\n".join(failures[:_MOST_FAILURES]))
        parts.append(f"{len(failures)} of {len(results)} variants failed:\n\n{listing}")
    found = {
        NOTE: "\n\n".join(parts),
        "trtflow.failed": f"{len(failures)} of {len(results)} variants",
        "trtflow.best.name": ", ".join(winners),
        "trtflow.best.model": ",".join(run.model_uri for run in winners.values() if run.model_uri),
    }
    return {key: value[:5000] for key, value in found.items()}


def tags(result: Result) -> dict[str, str]:
    found = {f"env.{name}": value for name, value in result.environment.items()}
    found[STATUS] = result.status
    found["trtflow.folder"] = str(result.folder)
    found["trtflow.command"] = result.command
    if commit := result.environment.get("git_commit"):
        found["mlflow.source.git.commit"] = commit
    if result.error:
        found["trtflow.error"] = str(result.error)
        found[NOTE] = _verbatim(str(result.error))
    if result.validation:
        found["trtflow.validation.ran_on"] = result.validation.ran_on
        found["trtflow.validation.data"] = result.validation.data
    for name, origin in (("model", result.model), ("data", result.data)):
        if origin:
            found[f"trtflow.{name}.uri"], found[f"trtflow.{name}.sha256"] = (
                origin.uri,
                origin.sha256,
            )
    if result.engine:
        found[ENGINE] = result.engine.sha256
    return {key: value[:5000] for key, value in found.items()}
