"""One run: checking its config, running its stages, and leaving its record."""

import errno
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from pydantic_core import to_jsonable_python

from trtflow import backends
from trtflow.artifacts import (
    Benchmark,
    Context,
    Description,
    Difference,
    Engine,
    Explanation,
    Model,
    Network,
    Profiles,
    Recipe,
    Status,
    Validation,
)
from trtflow.config.settings import Settings
from trtflow.entry.arguments import as_typed
from trtflow.entry.environment import environment
from trtflow.entry.preflight import preflight
from trtflow.entry.preload import preload
from trtflow.entry.workspace import named_by, workspace
from trtflow.entry.yaml_files import Tree, to_yaml
from trtflow.flow.context import DataPart
from trtflow.flow.hooks import Hook
from trtflow.flow.runner import Invocation, Outcome, paths_in, run_prechecks, run_stages
from trtflow.flow.typed import check
from trtflow.flow.wiring import Pipeline, wire
from trtflow.measure.budget import own_functions
from trtflow.records.encryption import cipher_for
from trtflow.records.manifest import settle, to_json
from trtflow.records.result import EngineFile, Failure, NetworkRecord, Result
from trtflow.system import files, hashing, secrets
from trtflow.system.errors import TransientError, TrtflowError, describe
from trtflow.system.timing_lock import TimingLock


@dataclass(frozen=True)
class Job:
    """A config that has passed every check that needs no model."""

    config: Tree
    overrides: tuple[str, ...]
    settings: Settings
    stages: Pipeline

    @classmethod
    def of(cls, tree: Tree, overrides: Sequence[str]) -> "Job":
        settings = settings_from(tree)
        stages = wire(tree["stages"], given=(Settings, Context, Invocation))
        if (part := tree.get("data_part", "all")) not in get_args(DataPart):
            raise TrtflowError(f"data_part={part!r}: it is all, search or holdout.")
        try:
            preflight(settings, stages)
            run_prechecks(stages.prechecks, {Settings: settings})
        except TrtflowError as error:
            raise TrtflowError(stages.in_its_names(str(error))) from None
        configs = dict(tree["stages"])
        for stage in stages:  # with the defaults filled in, and the user's secrets still hidden
            typed = secrets.hide(
                to_jsonable_python(stage.settings, fallback=repr), f"stages.{stage.name}"
            )
            numbers = {key: value for key, value in typed.items() if isinstance(value, int | float)}
            configs[stage.name] = {"_target_": None} | typed | configs[stage.name] | numbers
        config = to_json(settings) | {"stages": configs}
        if part != "all":  # a tuning trial's
            config["data_part"] = part
        return cls(config, tuple(map(as_typed, overrides)), settings, stages)

    def file_hashes(self) -> dict[str, str | None]:
        """Of the files that its stages' settings name, but for secrets, and of its own scores' code."""
        named = [
            value
            for stage in self.stages
            for key, value in stage.settings.items()
            if not secrets.speaks_of_secret(key)
        ]
        paths = paths_in([self.settings.tensorrt.plugins, named])
        if judge := self.stages.giving(Validation, "metric_decides"):
            paths += filter(None, map(_source_of, own_functions(judge.settings)))
        return {str(path): hashing.sha256(path) if path.is_file() else None for path in paths}


def _source_of(function: str) -> Path | None:
    """Its module's file. One in the project is named from there, as the project may move."""
    module = sys.modules.get(function.replace(":", ".").rpartition(".")[0])
    if not (source := getattr(module, "__file__", None)):
        return None
    path = Path(source).absolute()
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def settings_from(tree: Tree) -> Settings:
    return Settings(
        **check(Settings, {key: tree[key] for key in tree if key not in ("stages", "data_part")})
    )


def execute(
    job: Job, folder: Path, hooks: Sequence[Hook], timing_lock: TimingLock | None = None
) -> Result:
    settings, started = job.settings, time.time()
    files.write_text(folder / ".hydra" / "config.yaml", to_yaml(job.config))
    files.write_text(folder / ".hydra" / "overrides.yaml", to_yaml(job.overrides))
    encrypts = cipher_for(settings.encryption) is not None
    with workspace(settings, folder, encrypts=encrypts) as cache:
        for hook in hooks:
            hook.run_started(folder, job.config)
        context = Context(folder, cache, hooks, timing_lock, lambda: preload(settings, job.stages))
        context.named_by, context.data_part = named_by, job.config.get("data_part", "all")
        code = [backends.named(settings.backend), *(stage.function for stage in job.stages)]
        context.has_user_code = not all(each.__module__.startswith("trtflow.") for each in code)
        hashes = job.file_hashes()
        with timing_lock.working() if timing_lock else nullcontext():
            outcome = run_stages(
                job.stages, context, [settings, Invocation(job.config, job.overrides, job.stages)]
            )
        context.extras.stop()
        engine = outcome.get(Engine)
        only_describes = {kind for stage in job.stages for kind in stage.gives} == {Description}
        result = replace(
            _result(outcome, context, job.stages),
            started=started,
            seconds=round(time.time() - started, 3),
            overrides=job.overrides,
            config=job.config,
            encrypted=bool(engine.manifest.sealed) if engine else encrypts,
            files={
                path: now if now == hashes[path] else None
                for path, now in job.file_hashes().items()
            },
            environment=environment(None if only_describes else settings.device),
        )
        result.write()
        for finish in context.on_finish:
            finish()
        context.forget()
    for hook in hooks:
        hook.run_finished(folder)
    return Result.read(folder)


def _result(outcome: Outcome, context: Context, stages: Pipeline) -> Result:
    engine, validation, network = outcome.get(Engine), outcome.get(Validation), outcome.get(Network)
    failure = _failure(outcome, context.folder)
    if validation and not validation.passed and not failure:  # a user's own stage may only say so
        validator = stages.giving(Validation)
        failure = Failure(
            validator.name if validator else "", "the engine does not match the model."
        )
    failure = failure and replace(failure, message=stages.in_its_names(failure.message))
    engine = engine and engine.judged(validation)
    status: Status = "failed" if failure else engine.manifest.status if engine else "unverified"
    if engine and engine.path.is_relative_to(context.folder):
        engine = settle(engine, status)
    model, profiles = outcome.get(Model), outcome.get(Profiles)
    result = Result(
        folder=context.folder,
        status=status,
        error=failure,
        stages=tuple(
            replace(r, reason=r.reason and secrets.scrub(r.reason)) for r in outcome.records
        ),
        validation=validation,
        benchmark=outcome.get(Benchmark),
        model=replace(model, path=Path(model.path.name), processor=None) if model else None,
        network=NetworkRecord(network.inputs, network.outputs, network.operators)
        if network
        else None,
        profiles=profiles.items if profiles else None,
        conversion=network.conversion if network else None,
        optimization=network.optimization if network else None,
        description=outcome.get(Description),
        difference=outcome.get(Difference),
        explanation=outcome.get(Explanation),
        recipe=recipe.config if (recipe := outcome.get(Recipe)) else None,
        metrics=context.metrics,
        notes=tuple(map(secrets.scrub, context.notes)),
        warnings=tuple(stages.in_its_names(secrets.scrub(text)) for text in context.warnings),
    )
    if engine is None:
        return result
    manifest = engine.manifest
    return replace(
        result,
        engine=EngineFile(
            engine.path, engine.sha256, engine.bytes, str(manifest.library), manifest.precision
        ),
        data=validation.samples if validation else manifest.data,
        profiles=manifest.profiles,
        conversion=manifest.conversion,
        partition=manifest.partition or None,
        batching=manifest.batching,
        optimization=manifest.optimization,
    )


def _failure(outcome: Outcome, folder: Path) -> Failure | None:
    error, stage = outcome.error, str(outcome.failed_stage)
    if error is None:
        return None
    if isinstance(error, KeyboardInterrupt):
        return Failure(stage, "interrupted.", interrupted=True, transient=True)
    message = explain(error)
    if not isinstance(error, TrtflowError | OSError):
        log = folder / "traceback.log"
        files.write_text(log, secrets.scrub("".join(traceback.format_exception(error))))
        message += f"\n  Where it happened: {log}"
    return Failure(
        stage, message, transient=isinstance(error, TransientError | OSError | MemoryError)
    )


def explain(error: BaseException) -> str:
    remedies = {
        errno.ENOSPC: "Free some space, or put output_dir and cache.dir on another disk.",
        errno.ENOTDIR: "output_dir and cache.dir must be folders.",
        errno.EROFS: "Set output_dir and cache.dir to folders that can be written.",
        errno.EACCES: "Check its permissions; output_dir and cache.dir must be writable.",
    }
    remedy = remedies.get(error.errno or 0) if isinstance(error, OSError) else None
    return secrets.scrub(describe(error) + (f"\n  {remedy}" if remedy else ""))
