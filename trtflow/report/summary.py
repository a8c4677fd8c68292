"""What the terminal says of a finished run."""

import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from rich.table import Table

from trtflow.artifacts import (
    Batching,
    Benchmark,
    Conversion,
    Description,
    Optimization,
    Profile,
    extent,
    resized,
    spell_shapes,
)
from trtflow.records.result import SWEEP_FILE, Result
from trtflow.report import accuracy
from trtflow.report.terminal import (
    STYLES,
    console,
    in_bytes,
    mlflow_lines,
    ms,
    resume_command,
    table,
)
from trtflow.system.errors import listed

KEPT_HIGHER = "kept higher: "
_MOST_KEPT = 5


def summarize(result: Result) -> None:
    out = console()
    for part in (
        *_description(result.description),
        *_optimization(result.optimization),
        *_conversion(result.conversion),
        *_partition(result),
        *_batching(result.batching, result.profiles or ()),
        *accuracy.of_validation(result.validation),
        *accuracy.of_difference(result.difference),
        *accuracy.of_explanation(result.explanation),
        *_benchmark(result.benchmark, with_layers=not result.partition),
    ):
        out.print()
        out.print(part, soft_wrap=False) if isinstance(part, Table) else out.print(part)
    out.print()
    for note in result.notes:
        out.print(note)
    for warning in result.warnings:
        out.print(f"warning: {warning}", style="yellow")
    if engine := result.engine:
        out.print(
            f"{result.status}: {engine.precision} engine for {engine.library}",
            style=STYLES[result.status],
        )
        out.print(f"engine:  {engine.path}  ({in_bytes(engine.bytes)})")
    elif not (result.description or result.difference):
        out.print(f"folder:  {result.folder}")
    if result.mlflow:
        out.print(mlflow_lines(result.mlflow))
    if result.error and result.error.interrupted and (result.folder / SWEEP_FILE).exists():
        out.print(f"To go on:  {resume_command(result.folder)}")
    checked = result.validation
    has_run = checked and (
        checked.gpu or result.benchmark or checked.ran_on == result.config.get("backend")
    )
    if engine and result.status == "unverified" and not has_run:  # else a warning says what to do
        cause = "This engine has not run. " if not result.benchmark else ""
        out.print(f"{cause}To verify it on a GPU:\n  {_verify_command(result)}")


def _verify_command(result: Result) -> str:
    words = ["python", "-m", "trtflow", "pipeline=verify"]
    tracked = result.mlflow
    if tracked and tracked.model_uri and tracked.tracking_uri.startswith("http"):
        words += [f"engine=runs:/{tracked.run_id}", f"tracking.uri={tracked.tracking_uri}"]
    else:  # a local store does not travel; a folder does
        words.append(f"engine={result.folder}")
    keys = result.config.get("encryption") or {}
    words += [f"encryption.{name}={path}" for name, path in keys.items() if path]
    stages = filter(None, result.config.get("stages", {}).values())
    metric = result.validation and result.validation.metric
    asked: dict[str, object] = next(
        (stage for stage in stages if metric and stage.get("metric") == metric), {}
    )
    words += [
        f"validate.{key}={value}"
        for key, value in asked.items()
        if key.startswith("metric") and value is not None
    ]
    if result.validation and (scores := [each.name for each in result.validation.scores]):
        words.append(f"validate.score=[{','.join(scores)}]")
    if result.data and not Path(result.data.uri).exists():
        words.append(f"data={result.data.uri}")
    return shlex.join(words)


def _description(description: Description | None) -> Iterable[Table]:
    if description:
        facts = dict(description.facts)
        kept = [name for name in facts if name.startswith(KEPT_HIGHER)]  # the worst come first
        for name in kept[_MOST_KEPT:]:
            del facts[name]
        if len(kept) > _MOST_KEPT:
            facts[kept[_MOST_KEPT - 1]] += f"\n{len(kept) - _MOST_KEPT} more are in result.json"
        yield table(("", ""), facts.items())
    if description and description.outputs:
        yield table(
            ("", "index", "name", "type", "shape", ""),
            (
                (
                    mode,
                    str(t.index),
                    t.name,
                    t.dtype,
                    t.spelled,
                    "shape tensor" if t.is_shape_tensor else "",
                )
                for mode, tensors in (
                    ("input", description.inputs),
                    ("output", description.outputs),
                )
                for t in tensors
            ),
        )


def _shares(found: Mapping[str, float]) -> str:
    return ", ".join(f"{share:.1%} {name}" for name, share in found.items()) or "none"


def _optimization(optimization: Optimization | None) -> Iterable[str]:
    if optimization:
        counts = (f"{name} {places}" for name, places in optimization.rewrites.items())
        yield f"rewritten, and in how many places: {', '.join(counts)}"


def _conversion(conversion: Conversion | None) -> Iterable[str]:
    if conversion:
        lines = [
            f"weights: {_shares(conversion.weights)}; arithmetic: {_shares(conversion.arithmetic)}"
        ]
        if conversion.kept:
            nodes = listed((each.node for each in conversion.kept), _MOST_KEPT)
            lines.append(f"{KEPT_HIGHER}{nodes} (result.json says why)")
        yield "\n".join(lines)


def _partition(result: Result) -> Iterable[Table]:
    layers = result.benchmark.main.layers or () if result.benchmark else ()
    total = sum(layer.ms for layer in layers)
    times = {layer.nodes: f"{layer.ms / total:.0%}" for layer in layers}
    if result.partition:
        rows = (
            (
                part.backend,
                listed(part.refused or part.nodes, 4),
                str(len(part.nodes)),
                times.get(part.nodes, "-"),
            )
            for part in result.partition
        )
        yield table(("runs on", "nodes", "count", "of the time"), rows, right_from=2)


def _batching(batching: Batching | None, profiles: Iterable[Profile]) -> Iterable[str]:
    if not batching:
        return
    lines = []
    if batching.sizes:
        rows, lengths = (
            listed(sorted(set(sizes)))
            for sizes in zip(
                *(extent(each, batching.length) for each in batching.sizes), strict=True
            )
        )
        sizes = [f"batch {rows}"] if batching.rows else []
        sizes += [f"length {lengths}"] if batching.length else []
        rest = [resized(p.at(c), batching.length, 0, 0) for p in profiles for c in ("min", "max")]
        sizes += ["only with the other dimensions at opt"] if rest[::2] != rest[1::2] else []
        merged = " and merged" if batching.rows else ""
        lines.append(f"calls can be padded{merged}: {'; '.join(sizes)}")
    if batching.obstacle:
        what = "lengths are not padded" if batching.sizes else "calls are not padded or merged"
        lines.append(f"{what}: {batching.obstacle}")
    yield "\n".join(lines)


def _benchmark(benchmark: Benchmark | None, *, with_layers: bool) -> Iterable[Table]:
    if not benchmark:
        return
    yield table(
        (f"on {benchmark.device}", "GPU ms", "latency ms", "p99", "samples/s"),
        (
            (
                spell_shapes(p.shapes),
                ms(p.gpu_ms),
                ms(p.latency_ms),
                f"{p.latency_ms.p99:.3f}",
                f"{p.throughput:,.0f}",
            )
            for p in benchmark.points
        ),
        right_from=1,
    )
    if loads := benchmark.loads:
        yield table(
            (
                f"callers, each with {spell_shapes(loads[0].shapes)}",
                "latency ms",
                "p99",
                "samples/s",
            ),
            (
                (
                    str(each.callers),
                    ms(each.latency_ms),
                    f"{each.latency_ms.p99:.3f}",
                    f"{each.throughput:,.0f}",
                )
                for each in loads
            ),
            right_from=1,
        )
    if with_layers and (layers := benchmark.main.layers):
        rows = (
            (listed(layer.nodes or [layer.name], 3), f"{layer.ms:.4f}") for layer in layers[:10]
        )
        yield table(("slowest layers", "ms"), rows, right_from=1)
