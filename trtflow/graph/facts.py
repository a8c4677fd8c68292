"""What is known of an ONNX file. Plain values, so a cached run never has to import ONNX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trtflow.artifacts import Context, Shape, Tensor
from trtflow.flow import files
from trtflow.flow.digest import digest, installed
from trtflow.flow.errors import TrtflowError


@dataclass(frozen=True)
class Domain:
    """The values that are valid for an input. Integers run from `low` to below `high`."""

    kind: Literal["any", "mask", "positive", "unit", "integer", "length", "shape"] = "any"
    low: int = 0
    high: int = 2
    compared: tuple[float, ...] = ()
    """The constants that the graph compares it with, or what it computes from it."""


@dataclass
class Seen:
    """A tensor's peak magnitudes: highest and lowest in typical samples, and in the worst case."""

    high: float = 0.0
    low: float = float("inf")
    worst: float = 0.0
    shape: Shape = ()


@dataclass(frozen=True)
class Facts:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: dict[str, int]
    weights: dict[str, int]
    """Each external file, and the size that it must have at least."""
    domains: dict[str, Domain]
    precision: str
    sources: dict[str, frozenset[str]]
    """For each output, the inputs whose values it depends on."""
    branches: dict[str, frozenset[str]]
    """The same for the condition of each If node that has any."""
    labelled_outputs: tuple[str, ...]
    has_decisions: bool
    special_sizes: tuple[int, ...]

    @property
    def is_random(self) -> bool:
        return any(operator.startswith("Random") for operator in self.operators)


def versions() -> dict[str, str | None]:
    """The libraries that shape a graph or its reference outputs, for cache keys."""
    names = ("onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu", "numpy", "ml-dtypes")
    return {name: installed().get(name) for name in names}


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


def weights_file(model: Path, name: str, size: int = 0) -> Path:
    path = model.parent / name
    # A hub's cache links both the model and its weights into one other folder.
    homes = (model.parent.resolve(), model.resolve().parent)
    if not any(path.resolve().is_relative_to(home) for home in homes):
        raise TrtflowError(f'{model} takes weights from "{name}", which is outside its folder.')
    if not path.is_file():
        raise TrtflowError(f'{model} keeps its weights in "{name}", which is not beside it.')
    refuse_lfs_pointer(path)
    if path.stat().st_size < size:
        raise TrtflowError(f"{path} is cut short: {path.stat().st_size} of {size} bytes.")
    return path


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if b"version https://git-lfs" in file.read(32):
            raise TrtflowError(
                f"{path} is a Git LFS pointer, not the file itself.\n  Fetch it:  git lfs pull"
            )
