"""A model's facts and hash, from the cache where it has them."""

from pathlib import Path

from trtflow.artifacts import Context
from trtflow.flow.digest import installed
from trtflow.graph import reader
from trtflow.graph.facts import Facts
from trtflow.graph.weights import hash_of, weights_file
from trtflow.system import hashing


def versions(
    names: str = "onnx onnx-ir onnxscript onnxruntime onnxruntime-gpu numpy ml-dtypes",
) -> dict[str, str | None]:
    """For cache keys: by default, the libraries that shape a graph or its reference outputs."""
    return {name: installed().get(name) for name in names.split()}


def facts_of(path: Path, context: Context) -> Facts:
    key = ("facts", hashing.sha256(path))
    return context.once(
        key, lambda: context.cached((key, versions()), lambda _: reader.survey(path))
    )


def content_hash(path: Path, context: Context) -> str:
    """The hash of a graph with its external weights; without any, the file's own SHA-256."""

    def surveyed() -> list[Path]:
        return [weights_file(path, *each) for each in facts_of(path, context).weights.items()]

    return hash_of(path, context.once(_weights_key(path), surveyed))


def list_weights_beside(path: Path, context: Context) -> None:
    """Tell `content_hash` that the folder's other files are the graph's weights, to save a survey."""
    context.once(_weights_key(path), lambda: sorted({*path.parent.iterdir()} - {path}))


def _weights_key(path: Path) -> object:
    return "weights", path, hashing.sha256(path)


def standalone(path: Path, context: Context) -> Path:
    """A cached graph as onnx.load takes it, which refuses weights that are the cache's links.

    It is one file, unless it is large.
    """
    if not facts_of(path, context).weights:
        return path
    from trtflow.graph import io

    return io.save(io.load(path), context.cache.new_folder() / path.name)


def for_next_stage(path: Path, context: Context) -> Path:
    """Built-in stages and backends read a cached graph where it is."""
    return standalone(path, context) if context.has_user_code else path
