"""Keeping the kernels that TensorRT-RTX compiles at load, so that the next load is quick.

These files are a cache only: one that is damaged, or can't be written, costs a compilation.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from trtflow.artifacts import Manifest
from trtflow.backends.tensorrt.engine import NativeEngine
from trtflow.flow.digest import digest
from trtflow.system import files
from trtflow.system.gpu import Gpu

_SUFFIX = ".kernels"
_MOST_BYTES = 2**30


def default_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home) / "trtflow" / "kernels"


def file_for(folder: Path, key: object) -> Path:
    return folder / f"{digest(key)}{_SUFFIX}"


def engine_file(folder: Path, manifest: Manifest, device: Gpu) -> Path:
    return file_for(folder, ((manifest.sha256, manifest.kernels), device))


def read(path: Path) -> bytes | None:
    with suppress(OSError):
        saved = path.read_bytes()
        if hashlib.sha256(saved[32:]).digest() == saved[:32]:
            os.utime(path)
            return saved[32:]
    return None


def write(path: Path, kernels: bytes) -> None:
    """The least recently used files of its folder make room."""
    with suppress(OSError):
        with files.atomic(path) as partial:
            partial.write_bytes(hashlib.sha256(kernels).digest() + kernels)
        stored = [(file.stat(), file) for file in path.parent.glob(f"*{_SUFFIX}")]
        total = 0
        for stat, file in sorted(stored, key=lambda pair: -pair[0].st_mtime):
            total += stat.st_size
            if total > _MOST_BYTES:
                file.unlink()


class KernelFile:
    """An engine's file. It holds those that came with the engine too, once there are more."""

    def __init__(self, engine: NativeEngine, path: Path, shipped: bytes | None) -> None:
        self._engine, self._path = engine, path
        if known := read(path) or shipped:
            engine.load_kernels(known)
        self._size = len(known or b"")

    def save(self) -> None:
        kernels = self._engine.kernels()
        if kernels is not None and len(kernels) != self._size:
            write(self._path, kernels)
            self._size = len(kernels)
