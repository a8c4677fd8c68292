"""Running wired stages in order."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from trtflow.flow.context import Context
from trtflow.flow.hooks import StageRecord
from trtflow.flow.stage import Skipped, Stage, typed_settings
from trtflow.flow.wiring import Pipeline
from trtflow.system.errors import Rejected, TrtflowError

T = TypeVar("T")


@dataclass(frozen=True)
class Invocation:
    """A run's whole config and the overrides that made it, for a stage that starts other runs."""

    config: dict[str, Any]
    overrides: tuple[str, ...]
    stages: Pipeline


@dataclass(frozen=True)
class Revision:
    """New settings, by stage name, that a stage gives to those after it."""

    settings: dict[str, dict[str, Any]]


@dataclass
class Outcome:
    """The latest artifact of each kind, what each stage did, and the error that ended the run."""

    artifacts: dict[type, Any]
    records: list[StageRecord] = field(default_factory=list)
    error: BaseException | None = None
    failed_stage: str | None = None

    def get(self, kind: type[T]) -> T | None:
        return self.artifacts.get(kind)


def run_prechecks(checks: Iterable[Stage], artifacts: Mapping[type, Any]) -> list[Stage]:
    """Run those whose artifacts exist, and return the others."""
    waiting = []
    for check in checks:
        if all(need.kind in artifacts for need in check.takes):
            check.function(*check.arguments(artifacts), **check.settings)
        else:
            waiting.append(check)
    return waiting


def run_stages(stages: Pipeline, context: Context, given: Iterable[object]) -> Outcome:
    outcome = Outcome({type(artifact): artifact for artifact in (context, *given)})
    prechecks = stages.prechecks
    for number, stage in enumerate(stages):
        if outcome.error is not None:
            outcome.records.append(StageRecord(stage.name, "skipped", 0, "an earlier stage failed"))
            continue
        for hook in context.hooks:
            hook.stage_started(stage.name)
        started = time.perf_counter()
        context.cache_hits.clear()
        context.spare_work = _head_starts(stages[number + 1 :], outcome.artifacts)
        try:
            _run(stage, context, outcome.artifacts)
            prechecks = run_prechecks(prechecks, outcome.artifacts)
            reused = context.cache_hits and all(context.cache_hits)
            record = StageRecord(stage.name, "cached" if reused else "done", 0)
        except Skipped as reason:
            record = StageRecord(stage.name, "skipped", 0, str(reason))
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            record = StageRecord(stage.name, "failed", 0)
            outcome.error, outcome.failed_stage = error, stage.name
            if isinstance(error, Rejected) and error.evidence is not None:
                outcome.artifacts[type(error.evidence)] = error.evidence
        outcome.records.append(replace(record, seconds=round(time.perf_counter() - started, 4)))
        for hook in context.hooks:
            hook.stage_finished(outcome.records[-1])
    return outcome


def _head_starts(stages: Iterable[Stage], artifacts: Mapping[type, Any]) -> Iterator[None]:
    for work in (stage.head_start for stage in stages):
        if work and not work.lacks(artifacts):
            with suppress(Exception):  # its stage meets the same fault, and reports it
                yield from work.function(*work.arguments(artifacts), **work.settings)


def _run(stage: Stage, context: Context, artifacts: dict[type, Any]) -> None:
    if lacking := stage.lacks(artifacts):
        raise Skipped(f"this run has no {lacking.__name__}")
    taken = stage.arguments(artifacts)
    if Revision in artifacts and stage.name in artifacts[Revision].settings:
        stage = replace(
            stage,
            settings=typed_settings(
                stage.name, stage.function, artifacts[Revision].settings[stage.name]
            ),
        )
    if stage.cache:
        returned = _call_cached(stage, context, taken)
    else:
        returned = stage.function(*taken, **stage.settings)
    for artifact in returned if type(returned) is tuple else [returned]:
        if artifact is None:
            continue
        kind = next((kind for kind in stage.gives if isinstance(artifact, kind)), None)
        if kind is None:
            declared = ", ".join(kind.__name__ for kind in stage.gives) or "None"
            raise TrtflowError(
                f"returned {type(artifact).__name__}, but its return annotation says {declared}."
            )
        artifacts[kind] = artifact


def _call_cached(stage: Stage, context: Context, taken: list[Any]) -> Any:
    """A cached stage's `context.folder` is stored with what it returns."""

    def make(folder: Path) -> tuple[Any, list[str], dict[str, float]]:
        own = replace(context, folder=folder, warnings=[], metrics={})
        arguments = [own if item is context else item for item in taken]
        return stage.function(*arguments, **stage.settings), own.warnings, own.metrics

    given = [item for item in taken if item is not context and item is not None]
    given += paths_in([given, stage.settings])
    artifacts = [item for item in taken if item is not context]
    files = _files_named_by_text(stage.settings)
    named = [context.named_by(item, context) for item in (*given, *files)]
    key = (stage.function, stage.settings, artifacts, files, named)
    returned, warnings, metrics = context.cached(key, make, given=given)
    context.warnings += warnings
    context.metrics.update(metrics)
    return returned


def _files_named_by_text(value: object) -> list[Path]:
    """A path is often typed as `str`. `Path` would raise for some text that is no path."""
    texts = (os.path.expanduser(each) for each in _leaves(value) if isinstance(each, str))  # noqa: PTH111
    return [Path(text) for text in texts if os.path.isfile(text)]  # noqa: PTH113


def paths_in(value: object) -> list[Path]:
    return [each for each in _leaves(value) if isinstance(each, Path)]


def _leaves(value: object) -> list[object]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, each.name) for each in fields(value)]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]
