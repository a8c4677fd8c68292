"""Finding the engine or the stored run that a setting names."""

import re
from collections.abc import Iterator
from pathlib import Path

from trtflow.artifacts import Context, Engine
from trtflow.config.settings import Store
from trtflow.records.manifest import open_engine, read_record
from trtflow.records.result import FILE, SWEEP_FILE, Result
from trtflow.sources import mlflow_store
from trtflow.sources.mlflow_worker import mlflow_worker
from trtflow.system.errors import TrtflowError

_RUN_ID = re.compile("[0-9a-f]{32}")


def fetch(uri: str, store: Store, context: Context) -> Path:
    """An MLflow artifact, in a folder of its own."""
    return Path(mlflow_worker.ask("fetch_mlflow", store, uri, context.cache.new_folder()))


def engine_place(engine: str | None, store: Store, context: Context) -> Path:
    if not engine:
        raise TrtflowError(
            "say which engine:  engine=PATH, engine=RUN_FOLDER or engine=runs:/RUN_ID"
        )
    uri = f"runs:/{engine}" if _RUN_ID.fullmatch(engine) else engine
    if mlflow_store.is_mlflow(uri):
        return Path(mlflow_worker.ask("fetch_engine", store, uri, context.cache.new_folder()))
    _refuse_sweep(uri)
    return Path(uri)


def _refuse_sweep(reference: str) -> None:
    """A tuning run's folder has a result of its own."""
    folder = Path(reference).expanduser()
    if (folder / SWEEP_FILE).exists() and not (folder / FILE).exists():
        raise TrtflowError(
            f"{reference} is a sweep. Name one variant's folder, such as {reference}/0"
        )


def find_engine(engine: str | None, store: Store, context: Context) -> Engine:
    return open_engine(engine_place(engine, store, context))


def run_id_of(reference: str, store: Store) -> str | None:
    if _RUN_ID.fullmatch(reference):
        return reference
    return (
        mlflow_worker.ask("run_id_of", store, reference)
        if mlflow_store.is_mlflow(reference)
        else None
    )


def find_result(reference: str, store: Store, context: Context) -> Result | None:
    """The record of a run: by MLflow id or URI, by its folder, or by a file in that folder."""
    if run_id := run_id_of(reference, store):
        return Result.read(fetch(f"runs:/{run_id}/{FILE}", store, context).parent)
    path = Path(reference).expanduser()
    folder = path if path.is_dir() else path.parent
    return Result.read(folder) if path.exists() and (folder / FILE).exists() else None


def require_result(reference: str, store: Store, context: Context) -> Result:
    if result := find_result(reference, store, context):
        return result
    _refuse_sweep(reference)
    raise TrtflowError(f'"{reference}" is neither a run\'s folder nor an MLflow run id or URI.')


def results_in(sweep: Path) -> dict[str, Result]:
    variants = read_record(sweep / SWEEP_FILE)["variants"]
    folders = {variant["name"]: sweep / str(variant["number"]) for variant in variants}
    return {
        name: Result.read(folder) for name, folder in folders.items() if (folder / FILE).exists()
    }


def find_results(run: str | None, store: Store, context: Context, latest: int) -> dict[str, Result]:
    """By name: the runs that `run` lists, a sweep standing for its variants; else the latest."""
    references: list[str | None] = [*run.strip("[]").split(",")] if run else [None]
    if run and Path(run).expanduser().exists():
        references = [run]
    found: dict[str, Result] = {}
    for reference in references:
        for name, result in _results_of(reference and reference.strip(), store, context, latest):
            found[name if name not in found else f"{name} ({len(found)})"] = result
    return found


def _results_of(
    reference: str | None, store: Store, context: Context, latest: int
) -> Iterator[tuple[str, Result]]:
    run_id = run_id_of(reference, store) if reference else None
    if reference and not run_id:
        folder = Path(reference).expanduser().absolute()
        if (folder / SWEEP_FILE).exists():
            if (folder / FILE).exists():
                yield f"tune {folder.name}", Result.read(folder)
            yield from results_in(folder).items()
        else:
            yield folder.name, require_result(reference, store, context)
        return
    runs = mlflow_worker.ask("recorded_runs", store, run_id, store.experiment, latest)
    for each, name in runs.items():
        yield name, require_result(each, store, context)
