import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from trtflow import backends
from trtflow.artifacts import Context, Description, Model, Network, Profiles, Recipe, Settings
from trtflow.backends import gpu
from trtflow.flow.errors import TrtflowError
from trtflow.flow.runner import Invocation, Revision
from trtflow.flow.typed import AnyCase, Size
from trtflow.graph.request import PRODUCTS, QUANTIZED, WEIGHTED
from trtflow.settings import Precision
from trtflow.tuning.space import Traffic


def tune(
    model: Model,
    network: Network,
    profiles: Profiles,
    settings: Settings,
    invocation: Invocation,
    context: Context,
    *,
    seconds: Annotated[float, Field(gt=0), "No trial starts after this long."] = 600,
    precisions: Annotated[
        tuple[Annotated[Precision, AnyCase], ...],
        "The precisions to try; by default `precision` if it is below fp32, else all that can be.",
    ] = (),
    traffic: Annotated[
        tuple[Traffic, ...],
        "The shapes that matter: a list of {dims, shapes, weight}; else the corners.",
    ] = (),
    max_memory: Annotated[Size | None, "Limit on the engine's device memory, such as 2GiB."] = None,
    max_size: Annotated[Size | None, "Limit on the engine's file."] = None,
) -> tuple[Profiles, Settings, Revision, Recipe, Description]:
    """Find the fastest engine inside the budget; the stages after this one then build it."""
    if settings.backend == "tensorrt" and not gpu.find(settings.device):
        raise TrtflowError(
            "TensorRT engines are ranked by timing them, and there is no GPU.\n"
            "  To tune on the CPU:  backend=onnxruntime"
        )
    from trtflow.graph.session import CannotRun
    from trtflow.measure.cases import cases_for
    from trtflow.tuning import outcome, space, telling
    from trtflow.tuning.repair import Repair
    from trtflow.tuning.search import Search
    from trtflow.tuning.trials import Objective, Trial, Trials

    if settings.data and cases_for(model, network.inputs, profiles, settings, context).count() < 3:
        raise TrtflowError("tuning takes three samples at least: one is held out for the winner.")
    base = outcome.base_config(invocation.config, f"{__name__}.tune")
    _refuse_mistakes(network, settings, precisions, base["stages"]["convert"])
    targets = space.targets_of(profiles, traffic, network.inputs)
    objective = Objective(settings.objective, targets, max_memory, max_size)

    def config_of(candidate: space.Candidate) -> dict[str, object]:
        return space.config_of(candidate, base, profiles, targets)

    def repair(trial: Trial) -> Repair | None:
        context.progress(f"{trial.candidate.name}: finding the nodes to keep higher")
        try:
            return (
                Repair(trial, model, network, settings, context)
                if trial.result.conversion
                else None
            )
        except CannotRun as error:
            context.warn(f"{trial.candidate.precision} was not mended: {error}")
            return None

    build, on_gpu = base["stages"]["build"], settings.backend == "tensorrt"
    backend = backends.choose(settings)
    variations = [v for v in backend.variations() if all(build[key] is None for key in v)]
    standard = backend.library.name == "standard"
    trials = Trials(
        config_of, objective, settings, invocation.overrides, context, time.time() + seconds
    )
    has_products = bool(network.operators.keys() & PRODUCTS)
    search = Search(
        trials,
        repair,
        variations,
        may_drop_tf32=standard and build["tf32"] is None,
        may_widen_sums=on_gpu and has_products and not base["stages"]["convert"]["fp32_sums"],
    )
    winner = None
    try:
        one_shapes = on_gpu and bool(space.one_shape_profiles(profiles, targets))
        search.run(
            _precisions(network, settings, precisions, backend, base["stages"]["convert"]),
            one_shapes,
        )
        winner = outcome.choose(search, trials, objective, model, settings, context)
    finally:
        telling.write_report(trials, winner, settings)
        trials.close()
    trial = winner.trial
    config = config_of(trial.candidate)
    assert trial.result.profiles is not None
    return (
        Profiles(trial.result.profiles),
        replace(settings, precision=trial.candidate.precision, data_part="holdout"),  # type: ignore[arg-type]
        outcome.revision(config),
        outcome.recipe(config, model, context),
        telling.describe(winner, trials, settings, context),
    )


def _refuse_mistakes(
    network: Network, settings: Settings, precisions: Sequence[str], convert: dict[str, Any]
) -> None:
    """Those that would fail only some trials, and so let a slower one win."""
    from trtflow.graph import io
    from trtflow.graph.pins import pinned

    pins = {key: convert[key] for key in ("fp16", "fp32") if convert[key]}
    if pins:
        pinned(io.read(network.path), pins)
    for precision in precisions:
        if precision in QUANTIZED and not (settings.data or convert["table"]):
            raise TrtflowError(f"{precision} is calibrated on real samples:  data=samples.npz")


def _precisions(
    network: Network,
    settings: Settings,
    asked: Sequence[str],
    backend: backends.Backend,
    convert: dict[str, object],
) -> list[str]:
    """Those that this model and backend allow, the likeliest winner first."""
    if network.precision != "fp32":
        return [network.precision]
    if asked or settings.precision != "fp32":  # only the default leaves the choice open
        return list(asked or [settings.precision])
    weighted = {op: network.operators.get(op, 0) for op in WEIGHTED}

    def is_possible(precision: str) -> bool:
        if precision not in QUANTIZED:
            return not (precision == "bf16" and convert["fp16"])
        lacking = sum(weighted.get(op, 0) for op in backend.lacking(precision))
        return bool(settings.data or convert["table"]) and lacking < 0.9 * sum(weighted.values())

    on_gpu = ["fp16", "fp32", "bf16", "int8", "fp8"]
    every = on_gpu if settings.backend == "tensorrt" else ["fp32", "int8", "fp16"]
    return list(filter(is_possible, every))
