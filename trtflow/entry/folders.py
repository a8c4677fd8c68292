"""The folder that a run or a sweep writes into."""

import contextlib
import itertools
import shutil
import time
from pathlib import Path

from filelock import FileLock, Timeout

from trtflow.config.settings import Settings
from trtflow.records.result import SWEEP_FILE
from trtflow.sources import sqlite_store
from trtflow.sources.mlflow_store import store_uri
from trtflow.system.errors import TrtflowError

_LOCK = ".lock"


def _dated(output_dir: Path) -> Path:
    day = output_dir.absolute() / time.strftime("%Y-%m-%d")
    day.mkdir(parents=True, exist_ok=True)
    now = time.strftime("%H-%M-%S")
    for number in itertools.count(1):
        folder = day / (now if number == 1 else f"{now}-{number}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


def new_folder(asked: Path | None, settings: Settings) -> Path:
    """An empty one. An earlier run in the folder that is `asked` for moves to a dated one."""
    if asked is None:
        return _dated(settings.output_dir)
    needed = {"the working folder": Path.cwd(), "output_dir": settings.output_dir}
    needed["the cache"] = settings.cache_dir
    if settings.tracking.enabled and (file := sqlite_store.file_of(store_uri(settings.store))):
        needed["the MLflow store"] = file
    for key in ("model", "data", "engine", "run", "baseline", "config"):
        if (text := getattr(settings, key)) and Path(text).expanduser().exists():
            needed[f"{key}={text}"] = Path(text).expanduser()
    for what, path in needed.items():
        if path.resolve().is_relative_to(asked.resolve()):
            raise TrtflowError(
                f"{asked} can't be this run's folder: it holds {what}.\n"
                "  Choose another:  hydra.run.dir=FOLDER"
            )
    asked.mkdir(parents=True, exist_ok=True)
    with exclusively(asked):
        earlier = [entry for entry in asked.iterdir() if entry.name != _LOCK]
        is_ours = (asked / ".hydra" / "config.yaml").exists() or (asked / SWEEP_FILE).exists()
        if earlier and not is_ours:
            raise TrtflowError(f"{asked} holds other files. Give a run a folder of its own.")
        if earlier:
            archive = _dated(settings.output_dir)
            for entry in earlier:
                shutil.move(entry, archive)
    return asked


def exclusively(folder: Path) -> contextlib.AbstractContextManager[object]:
    try:
        return FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise TrtflowError(f"{folder} is still being run by another process.") from None
