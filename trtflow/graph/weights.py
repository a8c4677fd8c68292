"""The files that an ONNX model consists of."""

from collections.abc import Sequence
from pathlib import Path

from trtflow.flow.digest import digest
from trtflow.system import hashing
from trtflow.system.errors import TrtflowError


def weights_file(model: Path, name: str, size: int = 0) -> Path:
    path = model.parent / name
    if not any(path.resolve().is_relative_to(home) for home in _homes(model)):
        raise TrtflowError(f'{model} takes weights from "{name}", which is outside its folder.')
    if not path.is_file():
        raise TrtflowError(f'{model} keeps its weights in "{name}", which is not beside it.')
    refuse_lfs_pointer(path)
    if path.stat().st_size < size:
        raise TrtflowError(f"{path} is cut short: {path.stat().st_size} of {size} bytes.")
    return path


def hash_of(model: Path, weights: Sequence[Path]) -> str:
    """Records store this. Without external weights, it is the file's own SHA-256."""
    return digest([model, *weights]) if weights else hashing.sha256(model)


def _homes(model: Path) -> list[Path]:
    """The folders that its weights may be in.

    A hub's cache links a model and its weights into the repository's `blobs`. From there, large
    files are linked on into the `blobs` that all repositories share.
    """
    homes = [model.parent.resolve(), model.resolve().parent]
    if model.is_symlink():
        homes.append(blobs := (model.parent / model.readlink()).parent.resolve())
        if blobs.name == "blobs":
            homes.append(blobs.parent.parent / "blobs")
    return homes


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if b"version https://git-lfs" in file.read(32):
            raise TrtflowError(
                f"{path} is a Git LFS pointer, not the file itself.\n  Fetch it:  git lfs pull"
            )
