"""Finding the model, the engine or the stored run that a setting names."""

import re
from pathlib import Path

from trtflow import sources
from trtflow.artifacts import Context, Engine, Model, Settings
from trtflow.flow import files
from trtflow.flow.errors import TrtflowError, listed
from trtflow.graph.facts import content_hash, facts_of, versions, weights_file
from trtflow.manifest import open_engine
from trtflow.result import FILE, Result

DEMO = "builtin:demo"


def store_of(settings: Settings) -> str:
    return sources.store_uri(settings.tracking.uri, settings.output_dir)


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
    facts = facts_of(path, context)
    if any(weights_file(path, name).is_symlink() for name in facts.weights):
        # ONNX Runtime refuses weights behind a link, which is how a hub's cache holds them.
        folder = context.cache.new_folder()
        for name in (path.name, *facts.weights):
            files.link(path.parent / name, folder / name)
        path = folder / path.name
    return Model(uri, path, content_hash(path, context), facts.weights, facts.inputs, facts.outputs)


def _write_demo(folder: Path) -> Path:
    from trtflow.graph import demo

    return demo.write(folder)


def _from_mlflow(uri: str, settings: Settings, context: Context) -> Path:
    store, folder = store_of(settings), context.cache.new_folder()
    path = sources.fetch_mlflow(uri, folder, store)
    if path.is_file():
        for name in facts_of(path, context).weights:
            sibling = f"{uri.rpartition('/')[0]}/{name}"
            fetched = sources.fetch_mlflow(sibling, context.cache.new_folder(), store)
            if (path.parent / name).resolve().is_relative_to(folder.resolve()):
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
    if sources.is_mlflow(settings.engine):
        return sources.fetch_engine(settings.engine, context.cache.new_folder(), store_of(settings))
    return Path(settings.engine)


def find_engine(settings: Settings, context: Context) -> Engine:
    return open_engine(engine_place(settings, context))


def run_id_of(reference: str, settings: Settings) -> str | None:
    if re.fullmatch("[0-9a-f]{32}", reference):
        return reference
    return (
        sources.run_id_of(reference, store_of(settings)) if sources.is_mlflow(reference) else None
    )


def find_result(reference: str, settings: Settings, context: Context) -> Result | None:
    """The record of a run: by MLflow id or URI, by its folder, or by a file in that folder."""
    if run_id := run_id_of(reference, settings):
        uri, folder = f"runs:/{run_id}/{FILE}", context.cache.new_folder()
        return Result.read(sources.fetch_mlflow(uri, folder, store_of(settings)).parent)
    path = Path(reference).expanduser()
    folder = path if path.is_dir() else path.parent
    return Result.read(folder) if path.exists() and (folder / FILE).exists() else None
