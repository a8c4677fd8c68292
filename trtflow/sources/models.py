"""Finding the model that `model=` names."""

from pathlib import Path

from trtflow.artifacts import Context, Model
from trtflow.config.settings import Store
from trtflow.graph.cached import content_hash, facts_of, versions
from trtflow.graph.weights import weights_file
from trtflow.sources import hub, mlflow_store
from trtflow.sources.lookup import fetch
from trtflow.system import files
from trtflow.system.errors import TrtflowError, listed

DEMO = "builtin:demo"


def find_model(uri: str | None, store: Store, context: Context) -> Model:
    if uri is None or uri == DEMO:
        path, uri = context.cached(versions(), _write_demo), DEMO
    elif uri.startswith("hf://"):
        path, uri = hub.fetch(uri)
        for name in facts_of(path, context).weights:
            hub.fetch(uri, name)
    elif mlflow_store.is_mlflow(uri):
        path = _from_mlflow(uri, store, context)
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


def _from_mlflow(uri: str, store: Store, context: Context) -> Path:
    path = fetch(uri, store, context)
    if path.is_file():
        for name in facts_of(path, context).weights:
            fetched = fetch(f"{uri.rpartition('/')[0]}/{name}", store, context)
            if (path.parent / name).resolve().is_relative_to(path.parent.resolve()):
                files.link(fetched, path.parent / name)
        return path
    found = sorted(path.rglob("*.onnx"))
    if len(found) != 1:
        raise TrtflowError(
            f"{uri} must hold one ONNX file; it has {listed(f.name for f in found)}."
        )
    return found[0]
