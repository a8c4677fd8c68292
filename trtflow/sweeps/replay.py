"""Running a stored run again, from its record alone."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtflow.artifacts import Context, Origin, Settings
from trtflow.entry.job import Job, execute
from trtflow.entry.yaml_files import Tree, merge
from trtflow.flow.hooks import Hook
from trtflow.graph.profiles import spell_profile
from trtflow.measure.budget import own_functions
from trtflow.precision import tables
from trtflow.records.encryption import cipher_for
from trtflow.records.manifest import to_json
from trtflow.records.result import Result
from trtflow.sources import lookup, provenance
from trtflow.sources.models import DEMO
from trtflow.system.errors import TrtflowError, listed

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
RECIPE = (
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


class Replay:
    """`recipe` is the record's config, and `settings` this run's with the record's samples.

    `stage` is the name under which the user would allow the record's code to run.
    """

    def __init__(
        self, record: Result, settings: Settings, context: Context, stage: str, *, allow_code: bool
    ) -> None:
        assert record.model is not None
        stored, self._context = record.recipe or record.config, context
        if (code := list(_code_named(stored))) and not allow_code:
            raise TrtflowError(
                f"the record would run {listed(code)}.\n  If you trust it:  {stage}.allow_code=true"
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
        self.settings = settings = replace(settings, data=data)
        origin = Origin(record.model.uri, record.model.sha256)
        self.model = model = provenance.recorded_model(
            origin, record, settings.model, settings.sourcing, context
        )
        provenance.require_same_numbers(model, record.model.preprocessing)
        config = {key: stored[key] for key in RECIPE if key in stored}
        if model.is_derived:  # its ranges may have been chosen
            profiles = list(map(spell_profile, record.profiles or ()))
            config |= {"dims": {}, "shapes": {}, "profiles": profiles}
        if record.model.preprocessing:
            config["preprocess"] = to_json(record.model.preprocessing.settings)
        for name, own in config["stages"].items():
            if own and own.get("timing_cache"):  # a record does not get to name a file to write
                config = merge(config, {"stages": {name: {"timing_cache": None}}})
            if own and own.get("table") and "native_table" in own:
                config = merge(config, {"stages": {name: _stored_table(record, settings, context)}})
        self.recipe = config | {"model": model.uri, "data": record.data and record.data.uri}
        self.config: Tree = config | {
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

    def run(self, config: Tree, what: str = "") -> Result:
        """In a folder that lasts as long as this run. `config` is `self.config`, or one like it."""
        context = self._context

        class Progress(Hook):
            def stage_started(self, name: str) -> None:
                context.progress(f"{what}: {name}" if what else name)

        context.cache_hits.append(False)  # only the look-ups were cached
        return execute(Job.of(config, ()), context.cache.new_folder(), [Progress()])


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
        else:
            yield from own_functions(stage)
    yield from map(str, config.get("tensorrt", {}).get("plugins") or ())
