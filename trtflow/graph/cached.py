"""A model's facts and hash, from the cache where it has them."""

from pathlib import Path

from trtflow.artifacts import Context
from trtflow.flow.digest import digest, installed
from trtflow.graph.facts import Facts
from trtflow.graph.weights import weights_file
from trtflow.system import files


def versions(
    names: str = "onnx onnx-ir onnxscript onnxruntime onnxruntime-gpu numpy ml-dtypes",
) -> dict[str, str | None]:
    """For cache keys: by default, the libraries that shape a graph or its reference outputs."""
    return {name: installed().get(name) for name in names.split()}


def facts_of(path: Path, context: Context) -> Facts:
    def survey(_: Path) -> Facts:
        from trtflow.graph.survey import survey

        return survey(path)

    key = ("facts", files.sha256(path))
    return context.once(key, lambda: context.cached((key, versions()), survey))


def content_hash(path: Path, context: Context) -> str:
    """The hash of a graph with its external weights; without any, the file's own SHA-256."""
    weights = [weights_file(path, *each) for each in facts_of(path, context).weights.items()]
    return digest([path, *weights]) if weights else files.sha256(path)


def unlinked(path: Path, context: Context) -> Path:
    """A cached graph for a user's stage: onnx.load refuses weights that are the cache's links."""
    if not (weights := facts_of(path, context).weights):
        return path
    folder = context.cache.new_folder()
    for name in (path.name, *weights):
        files.copy(path.parent / name, folder / name)
    return folder / path.name
