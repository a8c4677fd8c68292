from typing import Annotated

from pydantic import Field

from trtflow import lookup
from trtflow.artifacts import Context, Description, Settings, Timing, spell_shapes
from trtflow.flow.errors import Rejected, TrtflowError
from trtflow.report.ranking import NOISE_FLOOR, slower
from trtflow.result import Result


def gate(
    settings: Settings,
    context: Context,
    *,
    slowdown: Annotated[
        float, Field(ge=0), "Share by which it may be slower, past the noise."
    ] = NOISE_FLOOR,
    error_growth: Annotated[float, Field(ge=0), "Share by which its error may be larger."] = 0.1,
    require_timing: Annotated[bool, "Fail when the two have no timings to compare."] = False,
) -> Description:
    """Compare `run` with `baseline`, at every shape that both were timed at."""
    if not (settings.run and settings.baseline):
        raise TrtflowError("say what to compare:  run=FOLDER baseline=models:/NAME@ALIAS")
    new, old = (
        lookup.require_result(each, settings, context) for each in (settings.run, settings.baseline)
    )
    if old.status != "verified" or not old.validation:
        raise TrtflowError(f"the baseline is {old.status}, so it sets no standard.")
    if new.status != "verified" or not new.validation:
        raise TrtflowError(f"the run is {new.status}." + (f"\n  {new.error}" if new.error else ""))
    ends = [result.model and result.model.interface for result in (new, old)]
    if ends[0] != ends[1]:
        raise TrtflowError(
            f"these are different models: their inputs and outputs are {ends[0]} and {ends[1]}."
        )
    facts = {"error": f"{new.validation.error:.3g}, from {old.validation.error:.3g}"}
    problems = []
    if new.validation.error > old.validation.error * (1 + error_growth) + 1e-6:
        problems.append(f"less accurate: its error is {facts['error']}")
    if (new.data and new.data.sha256) != (old.data and old.data.sha256):
        context.warn("the two were checked on different samples.")
    timings, obstacle = _timings(new, old, slowdown)
    for shapes, (change, is_slower) in timings.items():
        facts[shapes] = change
        problems += [f"slower at {shapes}: {change}"] * is_slower
    if obstacle:
        (problems.append if require_timing else context.warn)(
            f"timings were not compared: {obstacle}"
        )
    if problems:
        raise Rejected("\n  ".join(["worse than the baseline.", *problems]), Description(facts))
    return Description(facts | {"gate": "passed"})


def _timings(
    new: Result, old: Result, slowdown: float
) -> tuple[dict[str, tuple[str, bool]], str | None]:
    if not (new.benchmark and old.benchmark):
        return {}, "one of the two was not timed."
    if new.benchmark.device != old.benchmark.device:
        return {}, f"one ran on {new.benchmark.device}, the other on {old.benchmark.device}."

    def by_shapes(result: Result) -> dict[str, Timing]:
        points = result.benchmark.points if result.benchmark else ()
        return {spell_shapes(p.shapes): p.gpu_ms or p.latency_ms for p in points}

    now, before = by_shapes(new), by_shapes(old)
    found = {
        shapes: (
            f"{now[shapes].median:.4g} ms, from {was.median:.4g}",
            slower(now[shapes], was, floor=slowdown),
        )
        for shapes, was in before.items()
        if shapes in now
    }
    return found, None if found else "the two share no shape."
