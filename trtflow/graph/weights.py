"""The files that an ONNX model consists of."""

from pathlib import Path

from trtflow.system.errors import TrtflowError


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
