"""What the terminal says of errors and scores."""

from collections.abc import Iterable, Sequence

from rich.table import Table

from trtflow.artifacts import (
    Difference,
    Explanation,
    OutputError,
    Score,
    Validation,
    spell_shapes,
)
from trtflow.report.terminal import table
from trtflow.system.errors import apart_from, listed


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def of_validation(validation: Validation | None) -> Iterable[Table | str]:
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


def in_brief(validation: Validation) -> str:
    value = validation.metric_value
    metric = "" if value is None else f", {validation.metric} {apart_from(1, value, 6)}"
    scores = "".join(
        f", {each.name} drops by {each.drop:.3g} from {each.reference:.4g}"
        for each in validation.scores
    )
    return f"error {apart_from(validation.tolerance, validation.error, 3)}{metric}{scores}"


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


def of_difference(difference: Difference | None) -> Iterable[Table | str]:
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


def of_explanation(explanation: Explanation | None) -> Iterable[Table]:
    if explanation and explanation.suspects:
        nodes = (
            (each.node, each.operator, each.cause, f"{each.added:.2g}", f"{each.error:.2g}")
            for each in explanation.suspects
        )
        yield table(("node", "operator", "cause", "adds", "error after it"), nodes, right_from=3)
    if explanation and explanation.modules:
        modules = (
            (
                each.module,
                ", ".join(each.precisions),
                str(each.layers),
                f"{each.ms:.4f}",
                each.of_limit,
            )
            for each in explanation.modules[:10]
        )
        yield table(
            ("module", "precision", "layers", "ms", "of the GPU's limit"), modules, right_from=2
        )
