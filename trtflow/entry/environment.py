"""The libraries, hardware and commit that a run had."""

import platform
import subprocess
from contextlib import suppress
from pathlib import Path

from trtflow import __version__
from trtflow.flow.digest import installed
from trtflow.system import gpu
from trtflow.system.errors import TrtflowError

_LIBRARIES = (
    "tensorrt-rtx tensorrt-rtx-cu12 tensorrt tensorrt-cu12 tensorrt-cu13 cuda-bindings "
    "onnx onnx-ir onnxruntime numpy mlflow hydra-core torch transformers"
)


def environment(device: int | None) -> dict[str, str]:
    """With no `device`, CUDA is not started to ask for the GPU."""
    found = {
        "trtflow": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
    found |= {name: installed()[name] for name in _LIBRARIES.split() if name in installed()}
    with suppress(TrtflowError):  # the stage that needs the GPU says what is wrong with it
        if device is not None and (card := gpu.find(device)):
            found |= {"gpu": card.name, "gpu_capability": card.capability, "driver": card.driver}
    return found | _commit(Path.cwd())


def _commit(folder: Path) -> dict[str, str]:
    command = ["git", "describe", "--always", "--abbrev=40", "--exclude=*", "--dirty"]
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True, timeout=10
        )
        commit, dirty, _ = done.stdout.strip().partition("-dirty")
        return {"git_commit": commit, "git_dirty": str(bool(dirty)).lower()}
    return {}
