"""The reproduce stage: a stored run, built again from its record alone."""

from dataclasses import replace
from typing import Annotated

from trtflow.artifacts import (
    Benchmark,
    Context,
    Description,
    Engine,
    Model,
    Origin,
    Recipe,
    Settings,
    Validation,
)
from trtflow.config.precisions import precision_named
from trtflow.entry.arguments import key_of
from trtflow.flow.runner import Invocation
from trtflow.records.manifest import copy_engine, open_engine
from trtflow.records.result import Result
from trtflow.sources import lookup
from trtflow.sources.models import keep_derived
from trtflow.sweeps.replay import RECIPE, Replay
from trtflow.system.errors import Rejected, TrtflowError, listed


def reproduce(
    settings: Settings,
    invocation: Invocation,
    context: Context,
    *,
    allow_code: Annotated[
        bool, "Run the stages, metric, scores and data function that the record names."
    ] = False,
) -> tuple[Model, Engine, Validation | None, Benchmark | None, Recipe, Description]:
    """Build `run` again past the cache, and say how the two differ."""
    if not settings.run:
        raise TrtflowError("say which run:  run=RUN_ID or run=FOLDER")
    typed = (key_of(word).partition(".")[0] for word in invocation.overrides)
    if ignored := [key for key in typed if key in RECIPE and key != "stages"]:
        context.warn(f"the record decides {listed(ignored)}, so what you gave is not used.")
    record = lookup.require_result(settings.run, settings.store, context)
    if not (record.engine and record.model and not record.config.get("engine")):
        raise TrtflowError(f"{settings.run} built no engine, so there is none to reproduce.")
    replay = Replay(record, settings, context, "reproduce", allow_code=allow_code)
    model, settings = replay.model, replay.settings
    if not record.encrypted:
        keep_derived(model, context)
    rebuilt = replay.run(replay.config)
    facts = {
        f"environment: {name}": f"{record.environment.get(name, 'none')}, now {rebuilt.environment.get(name, 'none')}"
        for name in dict.fromkeys((*record.environment, *rebuilt.environment))
        if record.environment.get(name) != rebuilt.environment.get(name)
    } or {"environment": "the same"}
    facts["hashes"] = "the model and the data match" if settings.data else "the model matches"
    if rebuilt.error or not rebuilt.engine:
        raise Rejected(f"the rebuild failed in {rebuilt.error}", Description(facts))
    engine = open_engine(rebuilt.engine.path)
    manifest = replace(
        engine.manifest,
        model=Origin(model.uri, model.sha256),
        preprocessing=record.model.preprocessing,
    )
    engine = copy_engine(Engine(engine.path, manifest), context.folder / engine.path.name)
    identical = engine.sha256 == record.engine.sha256
    context.log_metric("identical", identical)
    facts["engine"] = "the same, byte for byte" if identical else "not the same bytes"
    if not identical:
        _compare_outputs(facts, record, engine, model, settings, context)
    validation = rebuilt.validation and replace(rebuilt.validation, samples=record.data)
    return model, engine, validation, rebuilt.benchmark, Recipe(replay.recipe), Description(facts)


def _compare_outputs(
    facts: dict[str, str],
    record: Result,
    engine: Engine,
    model: Model,
    settings: Settings,
    context: Context,
) -> None:
    from trtflow.measure.agreement import difference
    from trtflow.samples.cases import cases_for

    try:
        place = str(record.folder) if record.engine and record.engine.path.exists() else None
        stored = place or (record.mlflow and record.mlflow.model_uri)
        if not stored:
            raise TrtflowError("the first engine was not kept.")
        first = lookup.find_engine(stored, settings.store, context)
        cases = cases_for(
            model, engine.manifest.inputs, engine.profiles, settings.sampling, context
        )
        error = difference(first, engine, cases, settings.machine).error
    except TrtflowError as problem:
        facts["outputs"] = f"not compared: {str(problem).splitlines()[0]}"
        return
    tolerance = (
        record.validation.tolerance
        if record.validation
        else precision_named(engine.manifest.precision).tolerance or 0.05
    )
    context.log_metric("disagreement", error)
    facts["outputs"] = (
        f"{'agree' if error <= tolerance else 'differ'}: {error:.2g} apart, of {tolerance:g} allowed"
    )
    if error > tolerance:
        raise Rejected(f"the two engines' outputs {facts['outputs']}.", Description(facts))
