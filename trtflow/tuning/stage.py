import functools
import time
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from trtflow import backends
from trtflow.artifacts import (
    Batching,
    Context,
    Description,
    Model,
    Network,
    Plan,
    Profiles,
    Recipe,
    Settings,
)
from trtflow.config.precisions import FP32, PrecisionName
from trtflow.config.settings import Preprocess
from trtflow.entry.job import Job
from trtflow.entry.yaml_files import merge
from trtflow.flow.runner import Invocation, Revision
from trtflow.flow.typed import Size
from trtflow.graph.facts import PRODUCTS
from trtflow.optimize import catalog
from trtflow.optimize.cached import rewritten
from trtflow.records.manifest import to_json
from trtflow.records.result import DERIVED
from trtflow.system.errors import CannotRun, TrtflowError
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
        tuple[PrecisionName, ...],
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
    backend = backends.create(settings.backend, settings.machine)
    if not backend.can_run:
        raise TrtflowError(
            "engines are ranked by timing them, and there is no GPU.\n"
            "  To tune on the CPU:  backend=onnxruntime"
        )
    from trtflow.samples.cases import cases_for
    from trtflow.tuning import outcome, space, summary
    from trtflow.tuning.configs import Configs
    from trtflow.tuning.precisions import to_try
    from trtflow.tuning.repair import Repair
    from trtflow.tuning.rewrites import Rewrites
    from trtflow.tuning.search import Search
    from trtflow.tuning.trials import Objective, Trial, Trials

    sampling = settings.sampling
    cases = cases_for(model, network.inputs, profiles, sampling, context)
    if settings.data and cases.count() < 3:
        raise TrtflowError("tuning takes three samples at least: one is held out for the winner.")
    targets = space.targets_of(profiles, traffic, network.inputs)
    objective = Objective(settings.objective, targets, max_memory, max_size)
    has_limits = bool(max_memory or max_size)
    one_shapes = backend.uses_gpu and bool(space.one_shape_profiles(profiles, targets))
    # Where each shape of a range has to be compiled, that is most of a trial's time.
    screens = one_shapes and backend.compiles_at_load(backend.library)
    screens = screens and not has_limits and space.can_screen(cases)
    own_config = invocation.config
    kept = context.folder / DERIVED
    if model.is_derived and kept.exists():  # so that no trial exports it again
        how = model.preprocessing.settings if model.preprocessing else Preprocess()
        derived = {"model": str(kept), "preprocess": to_json(how)}
        invocation = replace(invocation, config=own_config | derived)
    configs = Configs(invocation, profiles, targets, backend.around, screens=screens)
    stages = configs.stages

    def is_left_open(kind: type, setting: str) -> bool:
        """Whether a stage has this setting, and the user has not set it."""
        return bool(stages.giving(kind, setting)) and stages.setting(kind, setting) is None

    def repair(trial: Trial) -> Repair | None:
        pin = configs.pin_for(trial.candidate.precision)
        if not (trial.result.conversion and stages.giving(Network, pin)):
            return None
        context.progress(f"{trial.candidate.name}: finding the nodes to keep higher")
        try:
            return Repair(trial, model, network, sampling, context)
        except CannotRun as error:
            context.warn(f"{trial.candidate.precision} was not repaired: {error}")
            return None

    @functools.cache
    def matching(precision: str) -> list[str]:
        if not is_left_open(Network, "rewrites") or network.precision != FP32:
            return []
        found = rewritten(network, catalog.REWRITES, precision, context)
        return list(found[1].rewrites) if found else []

    if not precisions and settings.precision != FP32:  # only the default leaves the choice open
        precisions = (settings.precision,)
    chosen = to_try(precisions, network, backend, stages, settings.data, has_limits=has_limits)
    Job.of(configs.to_check(space.Candidate(chosen[0], False), "ENGINE"), ())  # refuses early
    trials = Trials(
        configs, objective, settings, invocation.overrides, context, time.time() + seconds
    )
    has_products = backend.uses_gpu and bool(network.operators.keys() & PRODUCTS)
    search = Search(
        trials,
        repair,
        [each for each in backend.variations() if all(is_left_open(Plan, key) for key in each)],
        Rewrites(matching, settings, configs.of_trials),
        screens=screens,
        may_drop_tf32=backend.can_drop_tf32 and is_left_open(Plan, "tf32"),
        may_widen_sums=has_products and stages.setting(Network, "fp32_sums") is False,
        may_calibrate=is_left_open(Network, "calibration") and is_left_open(Network, "table"),
    )
    winner: summary.Winner | None = None
    asked = summary.question(model, configs.budget, objective)
    context.on_finish.append(lambda: summary.write_report(trials, winner, asked))
    try:
        context.uncached(lambda _: search.run(chosen, one_shapes))
        judges = (search, trials, objective, model, sampling, settings.machine, context)
        while not (winner := outcome.choose(*judges)):
            if not search.go_on():
                raise summary.no_winner(trials)
    finally:
        trials.close()
    trial = winner.trial
    config = configs.to_build(trial.candidate)
    if max_size:  # the engine that is built must be the one that was held to the limit
        config = merge(config, {"stages": stages.placed(Batching, {"max_sizes": 0})})
    context.data_part = "holdout"
    applied = list(trial.result.optimization.rewrites) if trial.result.optimization else []
    recorded = merge(config, {"stages": stages.placed(Network, {"rewrites": applied})})
    if screens:  # the whole range may have other default rewrites than the trial's shapes
        config = recorded
    recorded = recorded | {key: own_config[key] for key in ("model", "preprocess")}
    return (
        configs.profiles_of(trial.candidate),
        replace(settings, precision=trial.candidate.precision),
        Revision({stage.name: config["stages"][stage.name] for stage in stages}),
        outcome.recipe(recorded, model, context),
        summary.describe(winner, trials, settings.objective, context),
    )
