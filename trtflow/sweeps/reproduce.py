"""The reproduce stage: a stored run, built again from its record alone."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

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
from trtflow.entry.job import Job, execute
from trtflow.entry.yaml_files import merge
from trtflow.flow.hooks import Hook
from trtflow.flow.runner import Invocation
from trtflow.graph.profiles import spell_profile
from trtflow.measure.budget import BUILT_IN_METRICS
from trtflow.precision import tables
from trtflow.records.encryption import cipher_for
from trtflow.records.manifest import copy_engine, open_engine, to_json
from trtflow.records.result import Result
from trtflow.sources import lookup, provenance
from trtflow.sources.models import DEMO, keep_derived
from trtflow.system.errors import Rejected, TrtflowError, listed

_OWN_STAGES = {
    f"trtflow.stages.{name}.{name}"
    for name in (
        "parse",
        "profile",
        "batching",
        "optimize",
        "convert",
        "build",
        "serialize",
        "precompile",
        "validate",
        "benchmark",
    )
}
# What of a record decides the engine. Where things are written, and to whom, is this run's to say.
_RECIPE = (
    "dims",
    "shapes",
    "profiles",
    "precision",
    "backend",
    "tensorrt",
    "seed",
    "data_part",
    "partition",
    "stages",
)


def reproduce(
    settings: Settings,
    invocation: Invocation,
    context: Context,
    *,
    allow_code: Annotated[
        bool, "Run the stages, metric and data function that the record names."
    ] = False,
) -> tuple[Model, Engine, Validation | None, Benchmark | None, Recipe, Description]:
    """Build `run` again past the cache, and say how the two differ."""
    if not settings.run:
        raise TrtflowError("say which run:  run=RUN_ID or run=FOLDER")
    typed = (key_of(word).partition(".")[0] for word in invocation.overrides)
    if ignored := [key for key in typed if key in _RECIPE and key != "stages"]:
        context.warn(f"the record decides {listed(ignored)}, so what you gave is not used.")
    record = lookup.require_result(settings.run, settings.store, context)
    stored = record.recipe or record.config
    if not (record.engine and record.model and not stored.get("engine")):
        raise TrtflowError(f"{settings.run} built no engine, so there is none to reproduce.")
    if (code := list(_code_named(stored))) and not allow_code:
        raise TrtflowError(
            f"the record would run {listed(code)}.\n  If you trust it:  reproduce.allow_code=true"
        )
    if record.encrypted and not cipher_for(settings.encryption):
        raise TrtflowError(
            "that engine is encrypted, so this one must be:  encryption.key_file=FILE"
        )
    settings = provenance.as_recorded(settings, record.model.preprocessing)
    settings = replace(settings, seed=stored.get("seed", 0))
    data = None
    if record.data:
        named = settings.data or (
            record.data.uri if allow_code and not Path(record.data.uri).is_absolute() else None
        )
        data = provenance.recorded_data(record.data, record, named, settings.sourcing, context)
    settings = replace(settings, data=data)
    origin = Origin(record.model.uri, record.model.sha256)
    model = provenance.recorded_model(origin, record, settings.model, settings.sourcing, context)
    config = {key: stored[key] for key in _RECIPE if key in stored}
    if model.is_derived:  # its ranges may have been chosen
        config |= {
            "dims": {},
            "shapes": {},
            "profiles": list(map(spell_profile, record.profiles or ())),
        }
        if not record.encrypted:
            keep_derived(model, context)
    if record.model.preprocessing:
        config["preprocess"] = to_json(record.model.preprocessing.settings)
    for name, stage in config["stages"].items():
        if stage and stage.get("timing_cache"):  # a record does not get to name a file to write
            config = merge(config, {"stages": {name: {"timing_cache": None}}})
        if stage and stage.get("table") and "native_table" in stage:
            config = merge(config, {"stages": {name: _stored_table(record, settings, context)}})
    recipe = config | {"model": model.uri, "data": record.data and record.data.uri}
    config |= {
        "model": model.uri if model.uri == DEMO else str(model.path),
        "data": data,
        "preprocess": to_json(model.preprocessing.settings) if model.preprocessing else {},
        "pytorch": to_json(settings.pytorch),
        "cache": {"enabled": False},
        "tracking": {"enabled": False},
        "device": settings.device,
        "require_gpu": settings.require_gpu,
        "encryption": to_json(settings.encryption),
    }

    class Progress(Hook):
        def stage_started(self, name: str) -> None:
            context.progress(name)

    rebuilt = execute(Job.of(config, ()), context.cache.new_folder(), [Progress()])
    facts = {
        f"environment: {name}": f"{record.environment.get(name, 'none')}, now {rebuilt.environment.get(name, 'none')}"
        for name in dict.fromkeys((*record.environment, *rebuilt.environment))
        if record.environment.get(name) != rebuilt.environment.get(name)
    } or {"environment": "the same"}
    facts["hashes"] = "the model and the data match" if data else "the model matches"
    if rebuilt.error or not rebuilt.engine:
        raise Rejected(f"the rebuild failed in {rebuilt.error}", Description(facts))
    engine = open_engine(rebuilt.engine.path)
    manifest = replace(
        engine.manifest,
        model=Origin(model.uri, model.sha256),
        preprocessing=record.model.preprocessing,
    )
    engine = copy_engine(Engine(engine.path, manifest), context.folder / engine.path.name)
    context.cache_hits.append(False)  # only the look-ups were cached
    identical = engine.sha256 == record.engine.sha256
    context.log_metric("identical", identical)
    facts["engine"] = "the same, byte for byte" if identical else "not the same bytes"
    if not identical:
        _compare_outputs(facts, record, engine, model, settings, context)
    validation = rebuilt.validation and replace(rebuilt.validation, samples=record.data)
    return model, engine, validation, rebuilt.benchmark, Recipe(recipe), Description(facts)


def _stored_table(record: Result, settings: Settings, context: Context) -> dict[str, Any]:
    table = record.folder / tables.FILE
    if not table.exists() and record.mlflow:
        uri = f"runs:/{record.mlflow.run_id}/{tables.FILE}"
        table = lookup.fetch(uri, settings.store, context)
    return {"table": str(table), "native_table": None}


def _code_named(config: dict[str, Any]) -> Iterator[str]:
    for stage in filter(None, config["stages"].values()):
        if stage["_target_"] not in _OWN_STAGES:
            yield str(stage["_target_"])
        elif stage.get("metric") not in (None, *BUILT_IN_METRICS):
            yield str(stage["metric"])
    yield from map(str, config.get("tensorrt", {}).get("plugins") or ())


def _compare_outputs(
    facts: dict[str, str],
    record: Result,
    engine: Engine,
    model: Model,
    settings: Settings,
    context: Context,
) -> None:
    from trtflow.measure.agreement import disagreement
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
        error = disagreement(first, engine, cases, settings.machine)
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
