import json
import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from trtflow import backends
from trtflow.artifacts import (
    Context,
    Detector,
    Engine,
    Manifest,
    Model,
    Network,
    Profiles,
    Settings,
    Validation,
    spell_shapes,
)
from trtflow.config.precisions import FP16, PRECISIONS, precision_named
from trtflow.flow.stage import prechecked
from trtflow.graph.cached import content_hash, versions
from trtflow.measure.budget import (
    ACCURACY,
    BESIDE_A_METRIC,
    BUILT_IN_METRICS,
    Budget,
    MaxDrops,
    ScoreNames,
    Tolerance,
    metric_function,
    paired,
    split_tolerance,
    too_few,
)
from trtflow.system import gpu
from trtflow.system.errors import TrtflowError, listed, unknown

MetricName = Annotated[str, AfterValidator(lambda name: metric_function(name) and name)]
_COPIES = 8  # of a call's arrays, that generating, running and comparing hold at once


def _check_budget(
    settings: Settings,
    *,
    tolerance: Any,
    metric: str | None,
    metric_min: float | None,
    metric_max: float | None,
    score: tuple[str, ...],
    max_drop: tuple[float, ...],
) -> None:
    if (metric_min is not None or metric_max is not None) and not metric:
        raise TrtflowError("a bound needs its metric:  validate.metric=top1")
    if max_drop and not score:
        raise TrtflowError("max_drop needs its score:  validate.score=accuracy")
    if metric in BUILT_IN_METRICS and (metric_min or 0) > 1:
        raise TrtflowError(f"{metric} is 1 at most:  validate.metric_min=0.99")
    if score and not (settings.data or settings.engine):
        raise TrtflowError("a score needs labelled samples:  data=FILE")
    asked = Budget(0, metric, metric_min, metric_max, max_drops=paired(score, max_drop))
    has_default = settings.engine or precision_named(settings.precision).tolerance
    if not (tolerance or tolerance == 0 or asked.is_bounded or has_default):
        raise _no_budget(settings.precision)


def _check_outputs(
    model: Model, *, tolerance: Any, detector: str | None, detector_scores: str | None
) -> None:
    names = [tensor.name for tensor in model.outputs]
    for name in (name for name in split_tolerance(tolerance)[1] if name not in names):
        raise TrtflowError(f"validate.tolerance: {unknown('output', name, names)}")
    if detector:
        _scores_of_detector(model, detector_scores)


def _scores_of_detector(model: Model, given: str | None) -> str:
    names = [tensor.name for tensor in model.outputs]
    if given and given not in names:
        raise TrtflowError(f"validate.detector_scores: {unknown('output', given, names)}")
    found = [given] if given else [name for name in names if re.search("logit|score", name, re.I)]
    if len(found) != 1:
        raise TrtflowError(
            f"which of {listed(names)} has the classes' scores?  validate.detector_scores={names[0]}"
        )
    return found[0]


def _check_labels(
    model: Model,
    network: Network,
    profiles: Profiles,
    settings: Settings,
    context: Context,
    *,
    score: tuple[str, ...],
) -> None:
    if ACCURACY in score:
        from trtflow.measure.scores import require_labels
        from trtflow.samples.cases import cases_for

        require_labels(
            cases_for(model, network.inputs, profiles, settings.sampling, context, columns=True)
        )


def _no_budget(precision: str) -> TrtflowError:
    return TrtflowError(f"{precision} has no default budget. Give one:  validate.tolerance=0.05")


def _check_memory(network: Network, profiles: Profiles) -> None:
    import psutil

    memory = psutil.virtual_memory().total
    for corner in profiles.corners(("max",)):
        data = [tensor for tensor in network.inputs if not tensor.is_shape_tensor]
        size = sum(4 * math.prod(corner.shapes[tensor.name]) for tensor in data)
        if size > memory / _COPIES:
            raise TrtflowError(
                f"the inputs at {spell_shapes(corner.shapes)} take {size / 1e9:,.0f} GB, over an eighth"
                " of this machine's memory.\n  Lower the max, or only build:  pipeline=build"
            )


@prechecked(_check_budget, _check_outputs, _check_memory, _check_labels)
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

    _check_budget(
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
        scores = _scores_of_detector(model, detector_scores)
        asked = replace(asked, detector=Detector(scores, detector, min_confidence))
    budget = _budget(manifest, asked, common, metric_decides)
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
        if network and context.data_part != "search":  # tuning looks into its trials itself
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
    for doubt in too_few(validation.scores):
        context.warn(doubt)
    for reason in _why_unverified(validation, manifest):
        context.warn(f"unverified: {reason}")
    # The same samples may have had another path when this was cached.
    return replace(validation, samples=data.origin if data else None)


def _budget(
    manifest: Manifest, asked: Budget, tolerance: float | None, metric_decides: bool | None
) -> Budget:
    """What is not given comes from the engine's record, or else from its precision."""
    default, decides = precision_named(manifest.precision).tolerance, False
    if default is None and not manifest.conversion:
        # It arrived quantized, so its reference is quantized too.
        default = PRECISIONS[FP16].tolerance
    if recorded := manifest.check:
        if recorded.metric and not asked.metric:
            raise TrtflowError(
                "this engine was held to a metric, and a record can't make trtflow run code.\n"
                f"  Name it again, with its bounds:  validate.metric={recorded.metric}"
            )
        scores = {each.name: each.max_drop for each in recorded.scores}
        if {*scores} - {ACCURACY} and not asked.max_drops:
            raise TrtflowError(
                "this engine was held to a score, and a record can't make trtflow run code.\n"
                f"  Name it again:  'validate.score=[{','.join(scores)}]'"
            )
        named = {
            name: scores.get(name) if most is None else most
            for name, most in asked.max_drops.items()
        }
        asked = replace(
            asked,
            waived=asked.waived or recorded.waived,
            tolerances=(recorded.tolerances if tolerance is None else {}) | asked.tolerances,
            max_drops=named or scores,
            detector=asked.detector or recorded.detector,
        )
        if recorded.metric and recorded.tolerance == 1:  # as 0.1.0 recorded a deciding metric
            decides = True
        else:
            default, decides = recorded.tolerance, recorded.metric_decides
    if tolerance is not None:
        default, decides = tolerance, False
    elif default is None:
        if {tensor.name for tensor in manifest.outputs} <= asked.tolerances.keys():
            default = max(asked.tolerances.values())
        elif asked.is_bounded:
            default, decides = BESIDE_A_METRIC, True
        else:
            raise _no_budget(manifest.precision)
    elif not recorded and any(most is not None for most in asked.max_drops.values()):
        decides = True
    decides = decides if metric_decides is None else metric_decides
    return replace(asked, tolerance=default, metric_decides=decides)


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
        waiver = f"validate.waive={json.dumps([*validation.waived, *validation.unexercised], ensure_ascii=False)}"
        yield (
            f"{listed(validation.unexercised.values(), 6)}.\n"
            "  Give samples that exercise that:  data=FILE\n"
            f"  If no input can:  {shlex.quote(waiver)}"
        )
