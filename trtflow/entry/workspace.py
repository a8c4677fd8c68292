"""A run's cache and scratch space."""

import getpass
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtflow.config.settings import Settings
from trtflow.flow.cache import Cache
from trtflow.flow.context import Context
from trtflow.graph.cached import content_hash
from trtflow.sources.models import find_model
from trtflow.system import worker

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
        janitor.call("trtflow.system.worker.remove_if_orphaned", cache.scratch)
        yield cache


def named_by(item: object, context: Context) -> object:
    """The content that a cached stage can reach through a graph's file, or through the settings."""
    if isinstance(item, Path) and item.suffix.lower() == ".onnx" and item.is_file():
        return content_hash(item, context)
    if not isinstance(item, Settings):
        return None
    from trtflow.samples.data import data_of

    model = find_model(item.model, item.sourcing, context) if item.model else None
    others = [Path(text).expanduser() for text in (item.engine, item.run, item.baseline) if text]
    return model, data_of(item.sampling, model, context), context.data_part, others
