from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from trtflow.artifacts import Context, Engine, Model, Network, Settings, Validation
from trtflow.backends import gpu
from trtflow.flow.errors import TrtflowError, listed
from trtflow.graph.facts import content_hash, versions
from trtflow.measure.budget import TOLERANCES, Budget, metric_function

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
        "Largest relative L2 error of any output in any sample; 0.005 for fp32, 0.01 for fp16, 0.05 for bf16.",
    ] = None,
    metric: Annotated[
        MetricName | None, "top1, cosine, or module.function(outputs, reference) -> float."
    ] = None,
    metric_min: Annotated[float | None, "The metric's mean must be at least this."] = None,
    metric_max: Annotated[float | None, "The metric's mean must be at most this."] = None,
) -> Validation:
    """Compare the saved engine with the original model, at every corner of every profile."""
    from trtflow.measure.data import data_of

    manifest, recorded = engine.manifest, engine.manifest.check
    if recorded and recorded.metric and not metric:
        raise TrtflowError(
            "this engine was held to a metric, and a record can't make trtflow run code.\n"
            f"  Name it again, with its bounds:  validate.metric={recorded.metric}"
        )
    if tolerance is None:
        tolerance = recorded.tolerance if recorded else TOLERANCES.get(manifest.precision)
    if tolerance is None and not manifest.conversion:
        tolerance = TOLERANCES["fp16"]  # it arrived quantized, so its reference is quantized too
    if tolerance is None and metric_min is None and metric_max is None:
        raise TrtflowError(
            f"{manifest.precision} has no default budget. Give one:  validate.tolerance=0.05"
        )
    budget = Budget(1.0 if tolerance is None else tolerance, metric, metric_min, metric_max)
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

    what = (
        engine.sha256,
        manifest.weights,
        engine.profiles,
        graph and content_hash(graph, context),
    )
    samples = (data, settings.data_part, manifest.is_calibrated, settings.seed)
    against = (model.sha256, samples, budget, budget.function)
    validation = context.cached((what, against, device, manifest.library, versions()), check)
    if empty := [output.name for output in validation.outputs if not output.worst_sample]:
        context.warn(f"{listed(empty)} was empty in every call, so only its size was checked.")
    if metric and not data:
        context.warn(f"{metric} was measured on random inputs, which says little. Give `data`.")
    if validation.held_back:
        context.warn(
            f"on this GPU, {manifest.library} starts {validation.held_back} of this engine's kernels too "
            "early. trtflow.load holds them back; with another loader, outputs can be wrong."
        )
    if validation.unchecked:
        context.warn(
            f"unverified: nothing gives the right outputs at {', '.join(validation.unchecked)}. "
            "Add samples of those shapes, with expected outputs, to `data`."
        )
    # The same samples may have had another path when this was cached.
    return replace(validation, samples=data.origin if data else None)
