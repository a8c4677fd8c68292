"""`trtflow.sweep`, and `python -m trtflow -m`."""

import contextlib
import math
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from trtflow.artifacts import Settings
from trtflow.entry.arguments import as_typed, is_sweep, key_of, prepare
from trtflow.entry.compose import Composer
from trtflow.entry.folders import exclusively, new_folder
from trtflow.entry.job import Job, settings_from
from trtflow.records.result import Result, Results
from trtflow.report import files as report_files
from trtflow.report.live import SweepView
from trtflow.report.ranking import Row, first_mixed, rank
from trtflow.report.terminal import resume_command
from trtflow.sources import lookup
from trtflow.sources.mlflow_worker import mlflow_worker
from trtflow.sweeps import launching, plugins, resuming
from trtflow.sweeps.batch import Batch, composed_again, variant_of
from trtflow.sweeps.variants import SweepRecord, Variant, expand
from trtflow.system.errors import TrtflowError, listed
from trtflow.tracking import hook, tracker
from trtflow.tracking.destination import Destination


def sweep(overrides: Iterable[str] = (), *, quiet: bool = False) -> Results:
    """Run every combination of the overrides' values. A failed variant is a result like the rest."""
    words = prepare(overrides, multirun=True).overrides
    if folder := resuming.resume_folder(words):
        return _resume(folder, quiet)
    mlflow_worker.start_early(words, is_sweep=True)
    composer = Composer()
    words = (*plugins.sweeper_params(composer.hydra(words)), *words)
    first = composer.unchecked(words)
    if has_sweeper := plugins.has_sweeper(first.hydra):
        settings = Job.of(composer(first.overrides).tree, ()).settings
        record = SweepRecord.begun(words, (), tracks=settings.tracking.enabled)
    else:
        record, settings = _every_combination(words, composer)
    launcher = first.whole()
    launching.check_cluster(launcher, settings, [each.config for each in record.variants])
    folder = new_folder(first.folder("sweep"), settings)
    with exclusively(folder), first.environment():
        record.write(folder)
        return _run(folder, record, settings, launcher, quiet, composer if has_sweeper else None)


def _resume(folder: Path, quiet: bool) -> Results:
    record = resuming.read_resumed(folder)
    with exclusively(folder), contextlib.chdir(record.directory):
        composed = composed_again(record.overrides)
        with composed.environment():
            resuming.check_unchanged(folder, record)
            if record.is_search:
                return resuming.resume_search(folder, record, quiet)
            if not (configs := [each.config for each in record.variants if not each.problem]):
                raise TrtflowError(f"{folder} has no variant to go on from. Start a new sweep.")
            return _run(folder, record, settings_from(configs[0]), composed.whole(), quiet, None)


def _every_combination(words: tuple[str, ...], composer: Composer) -> tuple[SweepRecord, Settings]:
    made = [variant_of(number, *each, composer) for number, each in enumerate(expand(words))]
    valid = [settings for _, settings in made if settings]
    if not valid:
        raise TrtflowError(str(made[0][0].problem))
    for key in ("output_dir", "tracking", "jobs", "objective"):
        if any(getattr(settings, key) != getattr(valid[0], key) for settings in valid):
            raise TrtflowError(
                f"`{key}` is the whole sweep's, so it can't differ between variants."
            )
    variants = tuple(variant for variant, _ in made)
    return SweepRecord.begun(words, variants, tracks=valid[0].tracking.enabled), valid[0]


def _follow_sweeper(batch: Batch, record: SweepRecord, composer: Composer) -> None:
    """Each choice of the sweeper becomes a variant as it comes."""
    latest = {word.partition("=")[0]: word for word in record.overrides}.values()
    swept, fixed = list(filter(is_sweep, latest)), [w for w in latest if not is_sweep(w)]
    variants: dict[str, Variant] = {}

    def objective(chosen: list[str]) -> float:
        name = " ".join(map(as_typed, chosen)) or "the only variant"
        if name not in variants:
            variants[name], _ = variant_of(len(variants), name, (*fixed, *chosen), composer)
            replace(record, variants=tuple(variants.values())).write(batch.folder)
            batch.run([variants[name]])
        result = variants[name].result(batch.folder)
        return result.objective if result else math.inf

    plugins.run_sweeper(batch.launcher, swept, batch.folder, objective)


def _register(to: Destination, rows: Sequence[Row]) -> Iterator[str]:
    """Each name gets the best of its variants. Yields why one did not, which is no fault of theirs."""
    for name in dict.fromkeys(filter(None, (row.result.config.get("register") for row in rows))):
        own = [row for row in rows if row.result.config.get("register") == name]
        groups = {row.group for row in own if row.group}
        try:
            if best := next((row for row in own if row.best), None):
                hook.register(to, Result.read(best.result.folder), name)
            elif len(groups) > 1:
                raise TrtflowError(
                    f"its variants can't be ranked together: {listed(sorted(groups))}.\n"
                    "  Give each model its own `register`, in an experiment file or a config group."
                )
            else:
                raise TrtflowError("no variant is both verified and timed.")
        except TrtflowError as error:
            yield f"nothing was registered as {name}: {error}"


def _run(
    folder: Path,
    record: SweepRecord,
    settings: Settings,
    launcher: DictConfig,
    quiet: bool,
    composer: Composer | None,
) -> Results:
    """With a `composer`, a sweeper plugin chooses the variants."""
    view = SweepView(len(record.variants), quiet=quiet)
    batch = Batch(
        folder,
        settings,
        record.overrides,
        launcher,
        lambda variant, stage: view.working(variant.name, stage),
        lambda variant: view.finished(variant.name, variant.result(folder)),
    )
    name = " ".join(["sweep", *map(key_of, filter(is_sweep, record.overrides))])
    if batch.to:
        tracker.begin(batch.to, folder, name)
    interrupted, problems = False, []
    try:
        with view:
            if composer:
                _follow_sweeper(batch, record, composer)
            else:
                batch.run(record.variants)
    except KeyboardInterrupt:
        interrupted = True
    except TrtflowError as error:
        if not (composer and lookup.results_in(folder)):
            raise
        problems.append(str(error))
    rows = rank(lookup.results_in(folder), settings.objective)
    if mixed := first_mixed([row.result for row in rows]):
        problems.append(f"{mixed} changed during the sweep, so none is the best. Start a new one.")
    command = shlex.join(["python", "-m", "trtflow", "-m", *map(as_typed, record.overrides)])
    report_files.write(folder, rows, name, [command])
    best = [row.result.folder for row in rows if row.best]
    notes, tracked = [], None
    if batch.to:
        with contextlib.suppress(TrtflowError):  # `close_parent` reports it
            tracker.settle(batch.to, folder)  # for the variants' run ids in results.csv
        report_files.write_table(folder, rank(lookup.results_in(folder), settings.objective))
        status = "KILLED" if interrupted else tracker.status_of(row.result for row in rows)
        try:
            tracked = tracker.close_parent(batch.to, folder, best, status, command)
        except TrtflowError as error:
            notes.append(hook.not_recorded(batch.to, folder, error))
        if not (interrupted or mixed):
            problems += _register(batch.to, rows)
    if interrupted:
        notes.append(f"stopped. To go on:  {resume_command(folder)}")
    found = lookup.results_in(folder)
    view.conclude(rank(found, settings.objective), folder, tracked, [*notes, *problems])
    if interrupted:
        raise KeyboardInterrupt
    ok = not (problems or any(result.error for result in found.values()))
    winner = next((result for result in found.values() if [result.folder] == best), None)
    return Results(found.values(), folder, list(found), winner, tracked, ok=ok)
