"""Keeping the kernels that TensorRT-RTX compiles at load, so that the next load is quick."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from trtflow.backends.tensorrt.engine import NativeEngine
from trtflow.system import files

SUFFIX = ".kernels"
_MOST_BYTES = 2**30


def default_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home) / "trtflow" / "kernels"


class KernelFile:
    """A cache only: one that is damaged, or can't be written, costs a compilation and no more."""

    def __init__(self, engine: NativeEngine, folder: Path, key: str, shipped: bytes | None) -> None:
        """It holds the kernels that came with the engine too, once there are more than those."""
        self._engine, self._path, known = engine, folder / f"{key}{SUFFIX}", shipped
        with suppress(OSError):
            saved = self._path.read_bytes()
            if hashlib.sha256(saved[32:]).digest() == saved[:32]:
                known = saved[32:]
                os.utime(self._path)
        if known:
            engine.load_kernels(known)
        self._size = len(known or b"")

    def save(self) -> None:
        kernels = self._engine.kernels()
        if kernels is None or len(kernels) == self._size:
            return
        with suppress(OSError):
            with files.atomic(self._path) as partial:
                partial.write_bytes(hashlib.sha256(kernels).digest() + kernels)
            self._size = len(kernels)
            stored = [(file.stat(), file) for file in self._path.parent.glob(f"*{SUFFIX}")]
            total = 0
            for stat, file in sorted(stored, key=lambda pair: -pair[0].st_mtime):
                total += stat.st_size
                if total > _MOST_BYTES:
                    file.unlink()
