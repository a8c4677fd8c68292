import time
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from trtflow import backends
from trtflow.artifacts import Context, Description, Model, Network, Profiles, Recipe, Settings
from trtflow.backends import gpu
from trtflow.flow.errors import CannotRun, TrtflowError
from trtflow.flow.runner import Invocation, Revision
from trtflow.flow.typed import AnyCase, Size
from trtflow.graph.request import PRODUCTS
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
    from trtflow.measure.cases import cases_for
    from trtflow.tuning import outcome, space, telling
    from trtflow.tuning.precisions import to_try
    from trtflow.tuning.repair import Repair
    from trtflow.tuning.search import Search
    from trtflow.tuning.trials import Objective, Trial, Trials

    if settings.data and cases_for(model, network.inputs, profiles, settings, context).count() < 3:
        raise TrtflowError("tuning takes three samples at least: one is held out for the winner.")
    base = outcome.base_config(invocation.config, f"{__name__}.tune")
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

    convert, build = base["stages"]["convert"], base["stages"]["build"]
    backend, on_gpu = backends.choose(settings), settings.backend == "tensorrt"
    chosen = to_try(precisions, network, settings, backend, convert)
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
        may_widen_sums=on_gpu and has_products and not convert["fp32_sums"],
    )
    winner: telling.Winner | None = None
    context.on_finish.append(lambda: telling.write_report(trials, winner, settings))
    try:
        one_shapes = on_gpu and bool(space.one_shape_profiles(profiles, targets))
        search.run(chosen, one_shapes)
        winner = outcome.choose(search, trials, objective, model, settings, context)
    finally:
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
