from typing import Annotated

from pydantic import Field

from trtflow.artifacts import Context, Description, Settings
from trtflow.report import regressions
from trtflow.report.ranking import NOISE_FLOOR
from trtflow.sources import lookup
from trtflow.system.errors import Rejected, TrtflowError


def gate(
    settings: Settings,
    context: Context,
    *,
    slowdown: Annotated[
        float, Field(ge=0), "Share by which it may be slower, past the noise."
    ] = NOISE_FLOOR,
    error_growth: Annotated[
        float, Field(ge=0), "Share by which an output's error may be larger."
    ] = 0.1,
    error_floor: Annotated[
        float, Field(ge=0), "An error up to this passes, however small the baseline's is."
    ] = 0,
    metric_drop: Annotated[
        float | None, Field(ge=0), "How much worse the metric may be; else 1% of the baseline's."
    ] = None,
    require_timing: Annotated[
        bool, "Fail unless it was timed at the baseline's shapes, on the same device."
    ] = True,
    require_range: Annotated[bool, "Fail unless it takes every shape that the baseline takes."] = (
        True
    ),
    require_same_check: Annotated[
        bool, "Fail unless it was checked on the baseline's samples, outputs and metric."
    ] = True,
) -> Description:
    """Pass `run` only if it was compared with `baseline` in every way, and is no worse."""
    if not (settings.run and settings.baseline):
        raise TrtflowError("say what to compare:  run=FOLDER baseline=models:/NAME@ALIAS")
    new, old = (
        lookup.require_result(each, settings.store, context)
        for each in (settings.run, settings.baseline)
    )
    if old.status != "verified" or not old.validation:
        raise TrtflowError(f"the baseline is {old.status}, so it sets no standard.")
    if new.status != "verified" or not new.validation:
        raise TrtflowError(f"the run is {new.status}." + (f"\n  {new.error}" if new.error else ""))
    ends = [regressions.tensors_of(result) for result in (new, old)]
    if ends[0] != ends[1]:
        raise TrtflowError(
            f"these are different models: their inputs and outputs are {ends[0]} and {ends[1]}."
        )
    found = regressions.Findings()
    found.compare_errors(new, old, error_growth, error_floor)
    found.compare_metrics(new, old, metric_drop)
    found.compare_ranges(new, old)
    found.compare_timings(new, old, slowdown)
    required = {"timing": require_timing, "range": require_range, "same_check": require_same_check}
    problems = list(found.worse)
    for kind, gap in found.gaps:
        if required[kind]:
            problems.append(f"{gap}\n    To pass without that:  gate.require_{kind}=false")
        else:
            context.warn(gap)
    if problems:
        head = "worse than the baseline." if found.worse else "it can't stand in for the baseline."
        raise Rejected("\n  ".join([head, *problems]), Description(found.facts))
    return Description(found.facts | {"gate": "passed"})
