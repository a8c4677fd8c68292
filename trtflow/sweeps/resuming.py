"""Going on with a sweep or a search that was stopped."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from trtflow.artifacts import Context
from trtflow.entry.api import run_job
from trtflow.entry.arguments import literal, parse, prepare
from trtflow.entry.compose import compose
from trtflow.entry.job import Job, settings_from
from trtflow.entry.workspace import workspace
from trtflow.records.encryption import KEY_VARIABLE, cipher_for, refuse_other_key
from trtflow.records.result import SWEEP_FILE, Result, Results
from trtflow.report.ranking import first_mixed, written_files
from trtflow.sources import lookup
from trtflow.sources.models import find_model
from trtflow.sweeps.variants import SweepRecord, unset_among
from trtflow.system import hashing
from trtflow.system.errors import TrtflowError, listed


def resume_folder(overrides: Iterable[str]) -> Path | None:
    words = list(overrides)
    asked = [parse(word).value() for word in words if word.startswith("resume=")]
    if not any(asked):
        return None
    if len(words) > 1:
        raise TrtflowError("resume=FOLDER takes no other setting: it goes on as the sweep began.")
    return Path(literal(asked[0])).expanduser().absolute()


def check_unchanged(folder: Path, record: SweepRecord) -> None:
    """Variants made from different models, samples or other files must not end in one ranking.

    Call it in the sweep's working folder.
    """
    from trtflow.samples.data import data_of

    results = [result for result in lookup.results_in(folder).values() if result.model]
    if unset := unset_among(record.variables):
        raise TrtflowError(f"this sweep began with {listed(unset)} set. Set them as they were.")
    if mixed := first_mixed(results):
        raise _changed(mixed)
    for result in {repr(r.config["encryption"]): r for r in results if r.engine}.values():
        _require_same_key(result)
    distinct = {(r.config["model"], r.config["data"], r.data is None): r for r in results}
    for result in distinct.values():
        settings = settings_from(result.config)
        with workspace(settings, folder, encrypts=result.encrypted) as cache:
            context = Context(folder, cache)
            model = find_model(settings.model, settings.sourcing, context)
            now = (model, data_of(settings.sampling, None, context))
            context.extras.stop()
        for then, found in zip((result.model, result.data), now, strict=True):
            if then and found and then.sha256 != found.sha256:
                raise _changed(then.uri)
    written = written_files(results)
    for path, sha256 in {item for result in results for item in result.files.items()}:
        file = Path(path)
        if path not in written and not (file.is_file() and hashing.sha256(file) == sha256):
            raise _changed(path)


def _require_same_key(result: Result) -> None:
    if result.encrypted and result.engine and (path := result.engine.path).exists():
        if not cipher_for(asked := settings_from(result.config).encryption):
            raise TrtflowError(f"this sweep is encrypted. Set {KEY_VARIABLE} as it was.")
        refuse_other_key(path, asked)


def _changed(name: str) -> TrtflowError:
    return TrtflowError(f"{name} has changed since this sweep began. Start a new one.")


def read_resumed(folder: Path) -> SweepRecord:
    """Its record. In a project that was moved or copied, the sweep goes on in the new place."""
    record = SweepRecord.read(folder)
    output_dirs = {each.config["output_dir"] for each in record.variants if each.config}
    is_under_here = any(
        not Path(each).is_absolute() and Path(each).resolve() == folder.resolve().parents[1]
        for each in output_dirs
    )
    inside = Path(os.path.relpath(folder))
    is_copy = ".." not in inside.parts and (record.directory / inside / SWEEP_FILE).exists()
    is_still_there = folder.resolve().is_relative_to(record.directory.resolve())
    if ((is_under_here or is_copy) and not is_still_there) or not record.directory.exists():
        return replace(record, directory=Path.cwd())
    return record


def resume_search(folder: Path, record: SweepRecord, quiet: bool) -> Results:
    saved = prepare([f"config={folder / '.hydra' / 'config.yaml'}"]).overrides
    result = run_job(Job.of(compose(saved), record.overrides), folder, quiet=quiet)
    return Results([result], folder, ["tune"], result, result.mlflow, ok=True)
