"""Finding the model, the engine or the stored run that a setting names."""

import re
from collections.abc import Iterator
from pathlib import Path

from trtflow import sources
from trtflow.artifacts import Context, Engine, Model, Settings
from trtflow.flow import files
from trtflow.flow.errors import TrtflowError, listed
from trtflow.graph.facts import content_hash, facts_of, versions, weights_file
from trtflow.manifest import open_engine, read_record
from trtflow.mlflow_worker import mlflow_worker
from trtflow.result import FILE, SWEEP_FILE, Result

DEMO = "builtin:demo"
_RUN_ID = re.compile("[0-9a-f]{32}")


def store_of(settings: Settings) -> str:
    return sources.store_uri(settings.tracking.uri, settings.output_dir)


def fetch(uri: str, settings: Settings, context: Context) -> Path:
    """An MLflow artifact, in a folder of its own."""
    return Path(
        mlflow_worker.ask("fetch_mlflow", store_of(settings), uri, context.cache.new_folder())
    )


def find_model(uri: str, settings: Settings, context: Context) -> Model:
    if uri == DEMO:
        path = context.cached(versions(), _write_demo)
    elif uri.startswith("hf://"):
        path, uri = sources.fetch_hub(uri)
        for name in facts_of(path, context).weights:
            sources.fetch_hub(uri, name)
    elif sources.is_mlflow(uri):
        path = _from_mlflow(uri, settings, context)
    else:
        path = Path(uri).expanduser().absolute()
        uri = str(path)
        if not path.is_file():
            beside = listed(f.name for f in (path if path.is_dir() else path.parent).glob("*.onnx"))
            raise TrtflowError(f"there is no model file at {path}\n  ONNX files there: {beside}")
    context.watch([path])
    facts = facts_of(path, context)
    context.watch(weights_file(path, name) for name in facts.weights)
    if any(weights_file(path, name).is_symlink() for name in facts.weights):
        # ONNX Runtime refuses weights behind a link, which is how a hub's cache holds them.
        folder = context.cache.new_folder()
        for name in (path.name, *facts.weights):
            files.link(path.parent / name, folder / name)
        path = folder / path.name
    return Model(
        uri, path, content_hash(path, context), tuple(facts.weights), facts.inputs, facts.outputs
    )


def _write_demo(folder: Path) -> Path:
    from trtflow.graph import demo

    return demo.write(folder)


def _from_mlflow(uri: str, settings: Settings, context: Context) -> Path:
    path = fetch(uri, settings, context)
    if path.is_file():
        for name in facts_of(path, context).weights:
            fetched = fetch(f"{uri.rpartition('/')[0]}/{name}", settings, context)
            if (path.parent / name).resolve().is_relative_to(path.parent.resolve()):
                files.link(fetched, path.parent / name)
        return path
    found = sorted(path.rglob("*.onnx"))
    if len(found) != 1:
        raise TrtflowError(
            f"{uri} must hold one ONNX file; it has {listed(f.name for f in found)}."
        )
    return found[0]


def engine_place(settings: Settings, context: Context) -> Path:
    if not settings.engine:
        raise TrtflowError(
            "say which engine:  engine=PATH, engine=RUN_FOLDER or engine=runs:/RUN_ID"
        )
    uri = f"runs:/{settings.engine}" if _RUN_ID.fullmatch(settings.engine) else settings.engine
    if sources.is_mlflow(uri):
        return Path(
            mlflow_worker.ask("fetch_engine", store_of(settings), uri, context.cache.new_folder())
        )
    _refuse_sweep(uri)
    return Path(uri)


def _refuse_sweep(reference: str) -> None:
    """A tuning run's folder has a result of its own."""
    folder = Path(reference).expanduser()
    if (folder / SWEEP_FILE).exists() and not (folder / FILE).exists():
        raise TrtflowError(
            f"{reference} is a sweep. Name one variant's folder, such as {reference}/0"
        )


def find_engine(settings: Settings, context: Context) -> Engine:
    return open_engine(engine_place(settings, context))


def run_id_of(reference: str, settings: Settings) -> str | None:
    if _RUN_ID.fullmatch(reference):
        return reference
    return (
        mlflow_worker.ask("run_id_of", store_of(settings), reference)
        if sources.is_mlflow(reference)
        else None
    )


def find_result(reference: str, settings: Settings, context: Context) -> Result | None:
    """The record of a run: by MLflow id or URI, by its folder, or by a file in that folder."""
    if run_id := run_id_of(reference, settings):
        return Result.read(fetch(f"runs:/{run_id}/{FILE}", settings, context).parent)
    path = Path(reference).expanduser()
    folder = path if path.is_dir() else path.parent
    return Result.read(folder) if path.exists() and (folder / FILE).exists() else None


def require_result(reference: str, settings: Settings, context: Context) -> Result:
    if result := find_result(reference, settings, context):
        return result
    _refuse_sweep(reference)
    raise TrtflowError(f'"{reference}" is neither a run\'s folder nor an MLflow run id or URI.')


def results_in(sweep: Path) -> dict[str, Result]:
    variants = read_record(sweep / SWEEP_FILE)["variants"]
    folders = {variant["name"]: sweep / str(variant["number"]) for variant in variants}
    return {
        name: Result.read(folder) for name, folder in folders.items() if (folder / FILE).exists()
    }


def find_results(settings: Settings, context: Context, latest: int) -> dict[str, Result]:
    """By name: the runs that `run` lists, a sweep standing for its variants; else the latest."""
    references: list[str | None] = (
        [*settings.run.strip("[]").split(",")] if settings.run else [None]
    )
    if settings.run and Path(settings.run).expanduser().exists():
        references = [settings.run]
    found: dict[str, Result] = {}
    for reference in references:
        for name, result in _results_of(reference and reference.strip(), settings, context, latest):
            found[name if name not in found else f"{name} ({len(found)})"] = result
    return found


def _results_of(
    reference: str | None, settings: Settings, context: Context, latest: int
) -> Iterator[tuple[str, Result]]:
    run_id = run_id_of(reference, settings) if reference else None
    if reference and not run_id:
        folder = Path(reference).expanduser().absolute()
        if (folder / SWEEP_FILE).exists():
            if (folder / FILE).exists():
                yield f"tune {folder.name}", Result.read(folder)
            yield from results_in(folder).items()
        else:
            yield folder.name, require_result(reference, settings, context)
        return
    runs = mlflow_worker.ask(
        "recorded_runs", store_of(settings), run_id, settings.tracking.experiment, latest
    )
    for each, name in runs.items():
        yield name, require_result(each, settings, context)
