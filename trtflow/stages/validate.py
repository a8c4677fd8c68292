import json
import math
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from trtflow import backends
from trtflow.artifacts import (
    Context,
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
from trtflow.measure.budget import BESIDE_A_METRIC, BUILT_IN_METRICS, Budget, metric_function
from trtflow.system import gpu
from trtflow.system.errors import TrtflowError, listed

MetricName = Annotated[str, AfterValidator(lambda name: metric_function(name) and name)]
_COPIES = 8  # of a call's arrays, that generating, running and comparing hold at once


def _check_budget(
    settings: Settings,
    *,
    tolerance: float | None,
    metric: str | None,
    metric_min: float | None,
    metric_max: float | None,
) -> None:
    is_bounded = metric_min is not None or metric_max is not None
    if is_bounded and not metric:
        raise TrtflowError("a bound needs its metric:  validate.metric=top1")
    if metric in BUILT_IN_METRICS and (metric_min or 0) > 1:
        raise TrtflowError(f"{metric} is 1 at most:  validate.metric_min=0.99")
    has_default = settings.engine or precision_named(settings.precision).tolerance
    if tolerance is None and not (is_bounded or has_default):
        raise _no_budget(settings.precision)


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


@prechecked(_check_budget, _check_memory)
def validate(
    engine: Engine,
    model: Model,
    network: Network | None,
    settings: Settings,
    context: Context,
    *,
    tolerance: Annotated[
        float | None,
        Field(ge=0, allow_inf_nan=False),
        "Largest error of any output in any sample; 0.005 for fp32, 0.01 for fp16, 0.05 for bf16.",
    ] = None,
    metric: Annotated[
        MetricName | None, "top1, cosine, or module.function(outputs, reference) -> float."
    ] = None,
    metric_min: Annotated[float | None, "The metric's mean must be at least this."] = None,
    metric_max: Annotated[float | None, "The metric's mean must be at most this."] = None,
    metric_decides: Annotated[
        bool | None,
        "Let the metric replace the tolerance for what it sees; on for int8, fp8 and tuning with no `tolerance`.",
    ] = None,
    waive: Annotated[
        tuple[str, ...], "Outputs and If nodes that no input can exercise, to verify without."
    ] = (),
) -> Validation:
    """Compare the saved engine with the original model, over the range of every profile."""
    from trtflow.samples.data import data_of

    _check_budget(
        settings, tolerance=tolerance, metric=metric, metric_min=metric_min, metric_max=metric_max
    )
    manifest = engine.manifest
    asked = Budget(0, metric, metric_min, metric_max, waived=waive)
    budget = _budget(manifest, asked, tolerance, metric_decides)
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

        return checking.check(engine, model, graph, backend, budget, settings.sampling, context)

    plugins = settings.tensorrt.plugins
    if plugins or metric not in (None, *BUILT_IN_METRICS):  # what the user's code reads has no key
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
        asked = replace(asked, waived=asked.waived or recorded.waived)
        if recorded.metric and recorded.tolerance == 1:  # as 0.1.0 recorded a deciding metric
            decides = True
        else:
            default, decides = recorded.tolerance, recorded.metric_decides
    if tolerance is not None:
        default, decides = tolerance, False
    elif default is None:
        if asked.metric_min is None and asked.metric_max is None:
            raise _no_budget(manifest.precision)
        default, decides = BESIDE_A_METRIC, True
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
