"""Standard TensorRT's timing cache, as one file that many builds share."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from trtflow.system import files


def _read(config: Any, path: Path) -> Any:
    """One that is absent, damaged or of another version gives an empty cache."""
    with suppress(OSError):
        if (cache := config.create_timing_cache(path.read_bytes())) is not None:
            return cache
    return config.create_timing_cache(b"")


def attach(config: Any, path: Path) -> Any:
    """Returns the cache, which must outlive the build."""
    cache = _read(config, path)
    if not config.set_timing_cache(cache, ignore_mismatch=False):  # of another GPU
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, ignore_mismatch=False)
    return cache


def merge(config: Any, cache: Any, path: Path) -> None:
    """With what other builds have written meanwhile. Another GPU's file is left as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        stored = _read(config, path)
        if stored.combine(cache, ignore_mismatch=False):
            with files.atomic(path) as partial:
                partial.write_bytes(stored.serialize())
