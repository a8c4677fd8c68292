from typing import Annotated

from pydantic import Field

from trtflow.artifacts import Context, Description, Settings
from trtflow.measure.budget import MaxDrops, ScoreNames
from trtflow.report import regressions
from trtflow.report.ranking import NOISE_FLOOR
from trtflow.sources import lookup
from trtflow.stages.compare import compare_engines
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
    score: Annotated[
        ScoreNames, "Run both engines, and judge them by these scores; else by those on record."
    ] = (),
    max_drop: Annotated[
        MaxDrops,
        "How far a score may be below the baseline's: one for all, or one each; else the runs' own bounds.",
    ] = (),
    max_difference: Annotated[
        float | None,
        Field(ge=0),
        "With another model and no score: how far the outputs may differ; else the two tolerances.",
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
    require_same_answers: Annotated[
        bool, "With another model, fail unless scores or the engines' outputs show it no worse."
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
    drops = regressions.allowed_drops(new, old, score, max_drop)
    judged = set() if score else found.compare_scores(new, old, drops)
    outputs = {tensor.name for tensor in new.model.outputs} if new.model else set()
    if not require_same_answers or (new.model and new.model.sha256) == (
        old.model and old.model.sha256
    ):
        judged = outputs
    if score or outputs - judged:
        to_run: dict[str, float | None] = {name: drops[name] for name in score}
        try:
            difference = compare_engines(
                settings.run, settings.baseline, to_run, settings, context, timed=False
            )
        except TrtflowError as error:
            gap = f"the two engines' answers were not compared: {error}"
            found.gaps.append(("same_answers", gap))
        else:
            checks = (new.validation, old.validation)
            allowed = {name: sum(each.tolerance_of(name) for each in checks) for name in outputs}
            if max_difference is not None:
                allowed = dict.fromkeys(outputs, max_difference)
            found.compare_answers(difference, judged, allowed)
    found.compare_numbering(new, old)
    found.compare_ranges(new, old)
    found.compare_timings(new, old, slowdown)
    required = {
        "timing": require_timing,
        "range": require_range,
        "same_check": require_same_check,
        "same_answers": require_same_answers,
    }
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
