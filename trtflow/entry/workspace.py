"""A run's cache and scratch space."""

import getpass
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtflow.flow import worker
from trtflow.flow.cache import Cache
from trtflow.settings import Settings

_MEMORY, _ROOM = Path("/dev/shm"), 4e9


@contextmanager
def workspace(settings: Settings, folder: Path, *, encrypts: bool) -> Iterator[Cache]:
    """An encrypting run caches nothing, and keeps its plain files in memory where there is room."""
    if not encrypts:
        home = settings.cache_dir if settings.cache.enabled else folder / ".work"
        with Cache(home, settings.cache.max_gb * 1e9, enabled=settings.cache.enabled) as cache:
            yield cache
        return
    in_memory = _MEMORY.is_dir() and shutil.disk_usage(_MEMORY).free > _ROOM
    home = _MEMORY / f"trtflow-{getpass.getuser()}" if in_memory else folder / ".work"
    with Cache(home, 0, enabled=False) as cache, worker.Worker() as janitor:
        cache.scratch.chmod(0o700)
        janitor.call("trtflow.flow.worker.remove_if_orphaned", cache.scratch)
        yield cache
