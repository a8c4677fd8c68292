"""`trtflow.sweep`, and `python -m trtflow -m`."""

import contextlib
import shlex
from collections.abc import Iterable
from pathlib import Path

from trtflow import lookup
from trtflow.artifacts import Settings
from trtflow.entry.arguments import as_typed, parse, prepare
from trtflow.entry.job import new_folder, settings_from
from trtflow.flow.errors import TrtflowError
from trtflow.mlflow_worker import mlflow_worker
from trtflow.report import files as report_files
from trtflow.report.live import SweepView
from trtflow.report.ranking import rank
from trtflow.report.terminal import resume_command
from trtflow.result import Result, Results
from trtflow.sweeps import launching, resuming
from trtflow.sweeps.batch import Batch, variant_of
from trtflow.sweeps.variants import SweepRecord, expand
from trtflow.tracking import hook, tracker
from trtflow.tracking.destination import Destination


def sweep(overrides: Iterable[str] = (), *, quiet: bool = False) -> Results:
    """Run every combination of the overrides' values. A failed variant is a result like the rest."""
    words = prepare(overrides, multirun=True).overrides
    if resumed := resuming.resume_folder(words):
        folder, record = resumed, resuming.read_resumed(resumed)
        resuming.check_unchanged(folder, record)
        if record.is_search:
            return resuming.resume_search(folder, record, quiet)
        settings = _settings(record)
    else:
        mlflow_worker.start_early(words)
        record, settings = _compose(words)
        folder = new_folder(settings.output_dir)
        record.write(folder)
    with (
        resuming.exclusively(folder),
        contextlib.chdir(record.directory),
    ):
        return _run(folder, record, settings, quiet)


def _compose(words: tuple[str, ...]) -> tuple[SweepRecord, Settings]:
    made = [variant_of(number, *combination) for number, combination in enumerate(expand(words))]
    valid = [settings for _, settings in made if settings]
    if not valid:
        raise TrtflowError(str(made[0][0].problem))
    for key in ("output_dir", "tracking", "jobs", "register", "objective"):
        if any(getattr(settings, key) != getattr(valid[0], key) for settings in valid):
            raise TrtflowError(
                f"`{key}` is the whole sweep's, so it can't differ between variants."
            )
    variants = tuple(variant for variant, _ in made)
    launching.check_cluster(
        launching.launcher_config(words), valid[0], [v.config for v in variants]
    )
    return SweepRecord(words, Path.cwd(), variants), valid[0]


def _settings(record: SweepRecord) -> Settings:
    return settings_from(next(variant.config for variant in record.variants if not variant.problem))


def _register(to: Destination, best: Path | None, name: str) -> str | None:
    """Why not, if the best variant can't be registered. That is no fault of the variant's."""
    if best is None:
        return "no variant is both verified and timed."
    try:
        hook.register(to, Result.read(best), name)
    except TrtflowError as error:
        return str(error)
    return None


def _run(folder: Path, record: SweepRecord, settings: Settings, quiet: bool) -> Results:
    view = SweepView(len(record.variants), quiet=quiet)
    batch = Batch(
        folder,
        settings,
        record.overrides,
        lambda variant, stage: view.working(variant.name, stage),
        lambda variant: view.finished(variant.name, variant.result(folder)),
    )
    name = "sweep " + " ".join(
        o.partition("=")[0] for o in record.overrides if parse(o).is_sweep_override()
    )
    if batch.to:
        tracker.begin(batch.to, folder, name.strip())
    interrupted = False
    try:
        with view:
            batch.run(record.variants)
    except KeyboardInterrupt:
        interrupted = True
    rows = rank(lookup.results_in(folder), settings.objective)
    command = shlex.join(["python", "-m", "trtflow", "-m", *map(as_typed, record.overrides)])
    report_files.write(folder, rows, name, [command])
    best = next((row.result.folder for row in rows if row.best), None)
    notes, tracked = [], None
    if batch.to:
        status = "KILLED" if interrupted else tracker.status_of(row.result for row in rows)
        try:
            tracked = tracker.close_parent(batch.to, folder, best, status, command)
        except TrtflowError as error:
            notes.append(hook.not_recorded(batch.to, folder, error))
    refusal = None
    if batch.to and settings.register and not interrupted:
        refusal = _register(batch.to, best, settings.register)
        notes += [f"nothing was registered: {refusal}"] if refusal else []
    if interrupted:
        notes.append(f"stopped. To go on:  {resume_command(folder)}")
    found = lookup.results_in(folder)
    view.conclude(rank(found, settings.objective), folder, tracked, notes)
    if interrupted:
        raise KeyboardInterrupt
    ok = not any(result.error for result in found.values()) and not refusal
    winner = next((result for result in found.values() if result.folder == best), None)
    return Results(found.values(), folder, list(found), winner, tracked, ok=ok)
