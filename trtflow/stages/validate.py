import json
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from trtflow.artifacts import Context, Engine, Manifest, Model, Network, Settings, Validation
from trtflow.backends import gpu
from trtflow.backends.tensorrt import library
from trtflow.flow.errors import TrtflowError, listed
from trtflow.graph.facts import content_hash, versions
from trtflow.measure.budget import (
    BESIDE_A_METRIC,
    BUILT_IN_METRICS,
    TOLERANCES,
    Budget,
    metric_function,
)

MetricName = Annotated[str, AfterValidator(lambda name: metric_function(name) and name)]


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
    from trtflow.measure.data import data_of

    manifest = engine.manifest
    asked = Budget(0, metric, metric_min, metric_max, waived=waive)
    budget = _budget(manifest, asked, tolerance, metric_decides)
    device = gpu.find(settings.device) if manifest.backend == "tensorrt" else None
    graph = None
    if manifest.backend == "tensorrt" and device is None:
        if network is None:
            gpu.require(settings.device, "verifying a TensorRT engine")
        graph = network.path if network else None
    data = data_of(settings, context)

    def check(_: Path) -> Validation:
        from trtflow.measure import checking

        return checking.check(engine, model, graph, device, budget, settings, context)

    plugins = settings.tensorrt.plugins
    if plugins or metric not in (None, *BUILT_IN_METRICS):  # what the user's code reads has no key
        validation = context.uncached(check)
    else:
        plan = (engine.sha256, manifest.weights, engine.profiles, manifest.precision)
        what = (plan, manifest.conversion, graph and content_hash(graph, context))
        samples = (data, settings.data_part, settings.seed)
        libraries = (library.fingerprint(), versions())
        validation = context.cached((what, model.sha256, samples, budget, device, libraries), check)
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
    default, decides = TOLERANCES.get(manifest.precision), False
    if default is None and not manifest.conversion:
        default = TOLERANCES["fp16"]  # it arrived quantized, so its reference is quantized too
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
            raise TrtflowError(
                f"{manifest.precision} has no default budget. Give one:  validate.tolerance=0.05"
            )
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
