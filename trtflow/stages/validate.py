from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from trtflow.artifacts import Context, Engine, Model, Network, Settings, Skipped, Validation
from trtflow.backends import gpu
from trtflow.flow.errors import Rejected, TrtflowError, listed
from trtflow.graph.facts import content_hash, facts_of, versions
from trtflow.measure.budget import TOLERANCES, Budget, explanations, metric_function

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

    calibrated = bool(manifest.conversion and manifest.conversion.calibrated)

    def check(_: Path) -> Validation:
        from trtflow.graph.session import CannotRun
        from trtflow.measure import runners
        from trtflow.measure.cases import cases_for
        from trtflow.measure.reference import Reference
        from trtflow.measure.trial_run import require_compiles
        from trtflow.measure.validation import Runner, compare

        cases = cases_for(
            model, manifest.inputs, engine.profiles, settings, context, calibrated=calibrated
        )
        reference = Reference(model, context)
        if graph and (refusal := reference.refusal):
            raise Skipped(f"there is no GPU, and {refusal}")
        runner: AbstractContextManager[Runner]
        if graph is None:
            require_compiles(engine, cases, settings, context)
            runner = runners.OnEngine(engine, settings, context)
        elif graph == model.path and not manifest.precision.endswith(
            "16"
        ):  # one run serves both sides
            runner = nullcontext(lambda case: [reference.run(case.inputs)])
        else:
            runner = nullcontext(runners.on_cpu(graph, context))
        with device.quiet().working() if device else nullcontext(), runner as run:
            found = compare(cases, reference, run, budget.tolerance, budget.function, context)
            held_back = (
                run.loaded.held_back if isinstance(run, runners.OnEngine) and run.loaded else 0
            )
        if not found.cases:
            raise CannotRun(
                f"{reference.refusal}\n  Give `data` with expected outputs as the reference."
            )
        validation = Validation(
            ran_on="tensorrt" if device else "onnxruntime",
            data="real" if data else "random",
            passed=True,
            error=found.error,
            tolerance=budget.tolerance,
            engine_sha256=engine.sha256,
            outputs=found.outputs,
            cases=found.cases,
            unchecked=found.unchecked,
            reference="data" if found.used_expected else "onnxruntime",
            metric=metric,
            metric_value=found.metric,
            gpu=device.name if device else None,
            seed=settings.seed,
            held_back=held_back,
        )
        if breaches := budget.breaches(validation):
            breaches += explanations(facts_of(model.path, context).operators)
            evidence = replace(validation, passed=False, samples=data.origin if data else None)
            raise Rejected(
                "the engine does not match the model:\n  " + "\n  ".join(breaches), evidence
            )
        return validation

    what = (
        engine.sha256,
        manifest.weights,
        engine.profiles,
        graph and content_hash(graph, context),
    )
    against = (
        model.sha256,
        data,
        settings.data_part,
        calibrated,
        settings.seed,
        budget,
        budget.function,
    )
    validation = context.cached((what, against, device, manifest.library, versions()), check)
    if empty := [output.name for output in validation.outputs if not output.worst_sample]:
        context.warn(f"{listed(empty)} was empty in every call, so only its size was checked.")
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
    return replace(validation, samples=data.origin if data else None)
