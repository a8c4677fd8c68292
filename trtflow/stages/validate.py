import json
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from trtflow import backends
from trtflow.artifacts import (
    Batching,
    Context,
    Detector,
    Engine,
    Manifest,
    Model,
    Network,
    Profiles,
    Settings,
    Validation,
)
from trtflow.flow.stage import prechecked, with_head_start
from trtflow.graph.cached import content_hash, versions
from trtflow.measure.budget import (
    ACCURACY,
    Budget,
    MaxDrops,
    ScoreNames,
    Tolerance,
    metric_function,
    paired,
    split_tolerance,
    too_few,
    with_defaults,
)
from trtflow.stages.validate_prechecks import (
    check_budget,
    check_every_output_has_a_budget,
    check_labels,
    check_memory,
    check_outputs,
    scores_of_detector,
)
from trtflow.system import gpu
from trtflow.system.errors import TrtflowError, listed

_LARGE_DROP = 0.1
MetricName = Annotated[str, AfterValidator(lambda name: metric_function(name) and name)]


def _compute_references(
    model: Model,
    network: Network,
    profiles: Profiles,
    settings: Settings,
    context: Context,
    batching: Batching | None,
) -> Iterator[None]:
    from trtflow.measure.checking import compute_references
    from trtflow.samples.cases import cases_for

    calibrated = bool(network.conversion and network.conversion.calibrated)
    cases = cases_for(
        model, network.inputs, profiles, settings.sampling, context, calibrated=calibrated
    )
    on_gpu = backends.create(settings.backend, settings.machine).device
    yield from compute_references(cases, batching.sizes if batching and on_gpu else (), context)


@with_head_start(_compute_references)
@prechecked(
    check_budget, check_outputs, check_every_output_has_a_budget, check_memory, check_labels
)
def validate(
    engine: Engine,
    model: Model,
    network: Network | None,
    settings: Settings,
    context: Context,
    *,
    tolerance: Annotated[
        Tolerance,
        "Largest error in any sample: 0.005 for fp32, 0.01 for fp16, 0.05 for bf16. By output: [boxes:0.05].",
    ] = None,
    score: Annotated[
        ScoreNames,
        "accuracy, module.function(outputs, samples) -> float over the whole set, or a list of them.",
    ] = (),
    max_drop: Annotated[
        MaxDrops, "How far a score may fall below the model's; one for all, or one each."
    ] = (),
    metric: Annotated[
        MetricName | None, "top1, cosine, or module.function(outputs, reference) -> float."
    ] = None,
    metric_min: Annotated[float | None, "The metric's mean must be at least this."] = None,
    metric_max: Annotated[float | None, "The metric's mean must be at most this."] = None,
    metric_decides: Annotated[
        bool | None,
        "Let a metric or score replace the tolerance where it can. With no `tolerance`: on for max_drop, int8, fp8, tune.",
    ] = None,
    waive: Annotated[
        tuple[str, ...], "Outputs and If nodes that no input can exercise, to verify without."
    ] = (),
    detector: Annotated[
        Literal["softmax", "sigmoid", "none"] | None,
        "Compare only confident boxes. Their scores' activation: softmax (no object is last), sigmoid or none.",
    ] = None,
    detector_scores: Annotated[
        str | None, "The output with those scores; else the one named like logits or scores."
    ] = None,
    min_confidence: Annotated[
        float, Field(ge=0, le=1), "From this on, in the model or the engine, a box counts."
    ] = 0.5,
    keep_evidence: Annotated[
        bool, "Keep the built graph and the worst call if the engine passes, too."
    ] = False,
) -> Validation:
    """Compare the saved engine with the original model, over the range of every profile."""
    from trtflow.samples.data import data_of

    check_budget(
        settings,
        tolerance=tolerance,
        metric=metric,
        metric_min=metric_min,
        metric_max=metric_max,
        score=score,
        max_drop=max_drop,
    )
    manifest, (common, own) = engine.manifest, split_tolerance(tolerance)
    asked = Budget(
        0,
        metric,
        metric_min,
        metric_max,
        waived=waive,
        tolerances=own,
        max_drops=paired(score, max_drop),
    )
    if detector:
        scores = scores_of_detector(model, detector_scores)
        asked = replace(asked, detector=Detector(scores, detector, min_confidence))
    budget = with_defaults(manifest, asked, common, metric_decides)
    if budget.max_drops and not settings.data:
        raise TrtflowError("a score needs labelled samples:  data=FILE")
    if manifest.check and budget.tolerance > manifest.check.tolerance:
        context.warn(
            f"validate.tolerance is looser than the {manifest.check.tolerance:g} on record."
        )
    backend, graph = backends.create(manifest.backend, settings.machine), None
    if not backend.can_run:
        if network is None:
            gpu.require(settings.device, f"verifying an engine of {manifest.library}")
        graph = network.path if network else None
    data = data_of(settings.sampling, model, context)

    def check(_: Path) -> Validation:
        from trtflow.measure import checking
        from trtflow.measure.evidence import Evidence

        evidence = None
        is_trial = context.data_part == "search"  # tuning looks into those itself
        if network and (keep_evidence or not is_trial):
            evidence = Evidence(network, context, not manifest.sealed, keep_evidence)
        return checking.check(
            engine, model, graph, backend, budget, settings.sampling, context, evidence
        )

    plugins = settings.tensorrt.plugins
    if plugins or budget.runs_users_code or keep_evidence:  # what the user's code reads has no key
        validation = context.uncached(check)
    else:
        plan = (engine.sha256, manifest.weights, engine.profiles, manifest.precision)
        what = (
            plan,
            manifest.conversion,
            manifest.batching,
            graph and content_hash(graph, context),
        )
        samples = (data, context.data_part, settings.seed)
        libraries = (backend.fingerprint(), backend.device, versions())
        validation = context.cached((what, model.sha256, samples, budget, libraries), check)
    if metric and not data:
        context.warn(f"{metric} was measured on random inputs, which says little. Give `data`.")
    for each in (each for each in validation.scores if not each.sees):
        context.warn(
            f"the model's {each.name} is only {each.reference:.3g}, so it judges nothing."
            " Check the labels."
        )
    if (most := budget.max_drops.get(ACCURACY) or 0) > _LARGE_DROP:
        context.warn(
            f"accuracy may drop by {most * 100:g} points, as it runs from 0 to 1."
            f" For {most:g} points:  validate.max_drop={most / 100:g}"
        )
    for doubt in too_few(validation.scores):
        context.warn(doubt)
    for reason in _why_unverified(validation, manifest):
        context.warn(f"unverified: {reason}")
    # The same samples may have had another path when this was cached.
    return replace(validation, samples=data.origin if data else None)


def _why_unverified(validation: Validation, manifest: Manifest) -> Iterator[str]:
    if validation.held_back:
        yield (
            f"{manifest.library} starts {validation.held_back} of this plan's kernels too early, so"
            " outside trtflow.load its outputs can be wrong. Build it again from its model."
        )
    if validation.unchecked:
        yield (
            f"nothing gives the right outputs at {', '.join(validation.unchecked)}. "
            "Add samples of those shapes, with expected outputs, to `data`."
        )
    if validation.unexercised:
        boxes = ""
        if detector := validation.detector:
            boxes = f", counting only boxes at validate.min_confidence={detector.min_confidence:g} or more"
        waiver = f"validate.waive={json.dumps([*validation.waived, *validation.unexercised], ensure_ascii=False)}"
        yield (
            f"{listed(validation.unexercised.values(), 6)}{boxes}.\n"
            "  Give samples that exercise that:  data=FILE\n"
            f"  If no input can:  {shlex.quote(waiver)}"
        )
