"""Finding the model that `model=` names."""

from dataclasses import replace
from pathlib import Path

from trtflow.artifacts import Context, Model, Processor
from trtflow.config.settings import Preprocess, Sourcing, Store
from trtflow.graph.cached import content_hash, facts_of, versions
from trtflow.graph.images import image_input, normalizing
from trtflow.graph.tidying import repaired
from trtflow.graph.weights import weights_file
from trtflow.records.result import DERIVED
from trtflow.sources import hub, mlflow_store
from trtflow.sources.lookup import fetch
from trtflow.sources.preprocessing import find_processor, settle
from trtflow.sources.pytorch.source import source_of
from trtflow.system import files
from trtflow.system.errors import TrtflowError, listed

DEMO = "builtin:demo"
_ONLY_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def find_model(uri: str | None, sourcing: Sourcing, context: Context) -> Model:
    processor = None
    if source := source_of(uri or DEMO, sourcing, context):
        export = source.export(context)
        if export.note:
            context.note(export.note)
        model = _derived(export.path, source.uri, context)
        processor = source.processor
    else:
        model = _read(*_onnx_file(uri, sourcing.store, context), context)
    if processor or sourcing.sampling.data or sourcing.sampling.preprocess != Preprocess():
        return _with_preprocessing(model, processor, sourcing, context)
    return model


def keep_derived(model: Model, context: Context) -> None:
    """With it, the run is verified and reproduced elsewhere without PyTorch or the user's code."""
    if model.is_derived:
        kept = context.folder / DERIVED
        names = {kept.name: model.path} | {name: model.path.parent / name for name in model.weights}
        for name, path in names.items():
            (kept.parent / name).unlink(missing_ok=True)
            files.link(path, kept.parent / name)


def _onnx_file(uri: str | None, store: Store, context: Context) -> tuple[Path, str]:
    if uri is None or uri == DEMO:
        return context.cached(versions(), _write_demo), DEMO
    if uri.startswith("hf://"):
        path, uri = hub.fetch(uri)
        for name in facts_of(path, context).weights:
            hub.fetch(uri, name)
        return path, uri
    if mlflow_store.is_mlflow(uri):
        return _from_mlflow(uri, store, context), uri
    path = Path(uri).expanduser().absolute()
    if not path.is_file():
        beside = listed(f.name for f in (path if path.is_dir() else path.parent).glob("*.onnx"))
        is_like_a_repository = uri.count("/") == 1 and not path.parent.exists()
        hint = f"\n  For a model of the hub's:  model=hf://{uri}" if is_like_a_repository else ""
        if ".onnx," in uri:
            hint = "\n  To sweep over several models, add -m."
        raise TrtflowError(f"there is no model file at {path}\n  ONNX files there: {beside}{hint}")
    if path.suffix.lower() in _ONLY_WEIGHTS and _is_not_onnx(path):
        raise TrtflowError(
            f"{path} holds weights, and no graph that can be exported.\n"
            "  Write a function that loads them, and returns the module and example inputs:"
            "  model=module.function"
        )
    return path, str(path)


def _is_not_onnx(path: Path) -> bool:
    """An ONNX file begins with its first field, whatever its name ends in."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".safetensors" or file.read(1) != b"\x08"


def _read(path: Path, uri: str, context: Context) -> Model:
    context.watch([path])
    facts = facts_of(path, context)
    context.watch(weights_file(path, name) for name in facts.weights)
    if any(weights_file(path, name).is_symlink() for name in facts.weights):
        # ONNX Runtime refuses weights behind a link, which is how a hub's cache holds them.
        folder = context.cache.new_folder()
        for name in (path.name, *facts.weights):
            files.link(path.parent / name, folder / name)
        path = folder / path.name
    sha256, path = content_hash(path, context), repaired(path, context)
    return Model(uri, path, sha256, tuple(facts.weights), facts.inputs, facts.outputs)


def _derived(path: Path, uri: str, context: Context) -> Model:
    """It is repaired before it is hashed, so that the file that a run keeps has the model's hash."""
    return replace(_read(repaired(path, context), uri, context), is_derived=True)


def _with_preprocessing(
    model: Model, processor: Processor | None, sourcing: Sourcing, context: Context
) -> Model:
    from trtflow.samples.data import medium_of

    asked, medium = sourcing.sampling.preprocess, medium_of(sourcing.sampling, context)
    if asked.from_ and not processor:
        processor = find_processor(asked.from_, medium, sourcing.pytorch, context)
        if not processor:
            raise TrtflowError(f"preprocess.from: {asked.from_} has no tokenizer or processor.")
    elif medium and model.uri.startswith("hf://") and not (processor or asked.mean):
        processor = find_processor(hub.repository_of(model.uri), medium, sourcing.pytorch, context)
    how = settle(model, processor, medium, asked)
    if how and how.in_engine and (tensor := image_input(model.inputs)).dtype != "uint8":
        path = context.cached(
            (model.sha256, how.mean, how.std, versions()),
            lambda folder: normalizing(model.path, tensor, how.mean, how.std, folder),
        )
        model = _derived(path, model.uri, context)
    return replace(model, preprocessing=how, processor=processor)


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
