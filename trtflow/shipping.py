"""The runtime's own code and needs, for places that have no trtflow installed."""

import shutil
from pathlib import Path

from trtflow.artifacts import Manifest
from trtflow.backends.tensorrt.library import requirement

_NOT_NEEDED = shutil.ignore_patterns(
    "__pycache__", "_shipped", "entry", "stages", "report", "measure"
)


def copy_runtime(folder: Path) -> None:
    shutil.copytree(Path(__file__).parent, folder / "trtflow", ignore=_NOT_NEEDED)


def requirements(manifest: Manifest) -> list[str]:
    """The library is pinned, because only the version that built a plan can read it."""
    common = ["filelock", "ml-dtypes>=0.5", "numpy>=2", "pydantic>=2.10,<3"]
    name, version = manifest.library.name, manifest.library.version
    if name == "onnxruntime":
        return [*common, f"onnxruntime=={version}"]
    return [*common, "cuda-python>=13,<14", "nvidia-ml-py", requirement(name, version)]
