from typing import Annotated

from trtflow.artifacts import Context, Difference, Engine, Settings
from trtflow.measure.budget import MaxDrops, ScoreNames, paired, too_few
from trtflow.sources import lookup, provenance
from trtflow.system.errors import Rejected, TrtflowError


def compare(
    settings: Settings,
    context: Context,
    *,
    score: Annotated[
        ScoreNames, "accuracy, module.function(outputs, samples) -> float, or a list of them."
    ] = (),
    max_drop: Annotated[
        MaxDrops, "Fail if a score is this far below the baseline's; one for all, or one each."
    ] = (),
) -> Difference:
    """Run `engine` and `baseline` on the same samples: differences, scores and times."""
    if not (settings.engine and settings.baseline):
        raise TrtflowError("say what to compare:  engine=FOLDER baseline=models:/NAME@ALIAS")
    if max_drop and not score:
        raise TrtflowError("max_drop needs its score:  compare.score=accuracy")
    found = compare_engines(
        settings.engine, settings.baseline, paired(score, max_drop), settings, context, timed=True
    )
    if breaches := [each.breach("the baseline") for each in found.scores if not each.holds]:
        raise Rejected("\n  ".join(["the engine is worse than the baseline:", *breaches]), found)
    return found


def compare_engines(
    engine: str,
    baseline: str,
    max_drops: dict[str, float | None],
    settings: Settings,
    context: Context,
    *,
    timed: bool,
) -> Difference:
    """On `data`, or else on the samples that `engine` was checked on."""
    from trtflow.measure.agreement import difference, shared_range
    from trtflow.samples.cases import cases_for

    old: Engine = lookup.find_engine(baseline, settings.store, context)
    new, model, settings = provenance.recalled(engine, settings, context, other_data=True)
    if max_drops and not settings.data:
        raise TrtflowError("a score needs labelled samples:  data=FILE")
    now, before = new.manifest.preprocessing, old.manifest.preprocessing
    if now and before and (change := now.renumbered(before)):
        problem = (
            f"the engine has {change} than the baseline, so the same arrays mean other things."
        )
        if max_drops:
            raise TrtflowError(f"{problem} Score each in its own run, with validate.score.")
        context.warn(problem)
    profiles = shared_range(new.profiles, old.profiles)
    cases = cases_for(
        model, new.manifest.inputs, profiles, settings.sampling, context, columns=bool(max_drops)
    )
    context.cache_hits.append(False)  # only the look-ups can be cached
    found = difference(old, new, cases, settings.machine, max_drops=max_drops, timed=timed)
    for doubt in too_few(found.scores):
        context.warn(doubt)
    return found
