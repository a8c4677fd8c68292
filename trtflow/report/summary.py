"""What the terminal says of a finished run."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rich.table import Table

from trtflow.artifacts import (
    Batching,
    Benchmark,
    Conversion,
    Description,
    Difference,
    Explanation,
    Optimization,
    OutputError,
    Profile,
    Score,
    Validation,
    extent,
    resized,
    spell_shapes,
)
from trtflow.records.result import SWEEP_FILE, Result
from trtflow.report.terminal import STYLES, console, mlflow_lines, ms, resume_command, table
from trtflow.system.errors import apart_from, listed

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
        *_validation(result.validation),
        *_difference(result.difference),
        *_explanation(result.explanation),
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
        out.print(f"engine:  {engine.path}  ({engine.bytes / 1e6:.1f} MB)")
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


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _validation(validation: Validation | None) -> Iterable[Table | str]:
    if not validation:
        return
    where = validation.gpu or "the CPU"
    metric = (
        f"; {validation.metric} {apart_from(1, validation.metric_value, 6)}"
        if validation.metric_value is not None
        else ""
    )
    calls = sum(case.calls for case in validation.cases)
    shapes = len({spell_shapes(case.shapes) for case in validation.cases})
    own = "".join(f", {value:g} for {name}" for name, value in validation.tolerances.items())
    boxes = (
        validation.detector
        and f"; boxes from a confidence of {validation.detector.min_confidence:g}"
    )
    yield (
        f"checked on {where}: {_counted(calls, 'call')} at {_counted(shapes, 'shape')},"
        f" {validation.data} samples, tolerance {validation.tolerance:g}{own}{metric}{boxes or ''}"
    )
    yield _outputs(validation.outputs, "error")
    if decided := [output.name for output in validation.outputs if output.by_metric]:
        yield f"held to the {'scores' if validation.scores else 'metric'}, not the tolerance: {listed(decided)}"
    yield from _scores(validation.scores, "model")


def _outputs(outputs: Iterable[OutputError], measure: str) -> Table:
    return table(
        ("output", "worst sample", measure, "relative L2", "largest", "cosine"),
        (
            (
                o.name,
                o.worst_sample,
                f"{o.error:.2g}",
                f"{o.relative_l2:.2g}",
                f"{o.max_abs:.2g}",
                f"{o.cosine:.6f}",
            )
            for o in sorted(outputs, key=lambda output: -output.error)[:10]
        ),
        right_from=2,
    )


def _scores(scores: Sequence[Score], reference: str) -> Iterable[Table]:
    rows = (
        (
            each.name,
            str(each.samples),
            f"{each.reference:.5g}",
            "-" if each.value is None else f"{each.value:.5g}",
            f"{each.drop:.2g}",
            "{:.2g} to {:.2g}".format(*each.interval) if each.interval else "-",
            "-" if each.max_drop is None else f"{each.max_drop:g}",
        )
        for each in scores
    )
    if scores:
        header = ("score", "samples", reference, "engine", "drop", "95% interval", "allowed")
        yield table(header, rows, right_from=1)


def _difference(difference: Difference | None) -> Iterable[Table | str]:
    if not difference:
        return
    yield f"compared with the baseline on {_counted(difference.samples, 'sample')}"
    yield _outputs(difference.outputs, "difference")
    if difference.moved:
        moved = ((each.sample, each.output, f"{each.difference:.2g}") for each in difference.moved)
        yield table(("moved most", "output", "difference"), moved, right_from=2)
    yield from _scores(difference.scores, "baseline")
    if difference.times:
        times = (
            (
                spell_shapes(t.shapes),
                f"{t.ms:.4g}",
                f"{t.baseline_ms:.4g}",
                f"{t.baseline_ms / t.ms:.2f}",
            )
            for t in difference.times
        )
        yield table(("shapes", "ms", "baseline's", "times as fast"), times, right_from=1)


def _explanation(explanation: Explanation | None) -> Iterable[Table]:
    if explanation and explanation.suspects:
        nodes = (
            (each.node, each.operator, each.cause, f"{each.added:.2g}", f"{each.error:.2g}")
            for each in explanation.suspects
        )
        yield table(("node", "operator", "cause", "adds", "error after it"), nodes, right_from=3)
    if explanation and explanation.modules:
        modules = (
            (each.module, ", ".join(each.precisions), str(each.layers), f"{each.ms:.4f}")
            for each in explanation.modules[:10]
        )
        yield table(("module", "precision", "layers", "ms"), modules, right_from=2)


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
