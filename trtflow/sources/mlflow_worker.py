"""The process in which a run uses MLflow.

Its slow import then overlaps the pipeline, its global state stays apart from the user's, and if
this process is killed the worker still closes the open runs.
"""

import atexit
import gc
import os
import re
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from trtflow.sources import sqlite_store
from trtflow.sources.mlflow_store import store_uri
from trtflow.system.errors import TrtflowError
from trtflow.system.forking import forget_after_fork
from trtflow.system.worker import Crashed, Worker, cores

if TYPE_CHECKING:  # its import would delay the start of MLflow's worker
    from trtflow.config.settings import Store

_RELEVANT = re.compile("^(MLFLOW|AWS|AZURE|GOOGLE|DATABRICKS)_|(?i:_proxy)$")
_NO_TRACKING = {"tracking.enabled=false", "pipeline=inspect"}
_NO_TRACKING |= {"--version", "--cfg", "-c", "--info", "-i", "-sc"}
_START_RECORDERS = "trtflow.tracking.recorders.start"


class MLflowWorker:
    """One serves a process, for as long as its environment stays the same.

    Functions are named from inside the package, as in `tracking.runs.record`.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._worker: Worker | None = None
        self._made_for: object = None
        self._inodes: dict[Path, int | None] = {}  # of the SQLite files that it has opened
        self._has_recorders = False

    def start(self) -> Worker:
        variables = {name: value for name, value in os.environ.items() if _RELEVANT.search(name)}
        with self._lock:
            if not (self._worker and self._worker.alive and self._made_for == variables):
                self.close()
                self._worker, self._made_for = Worker(), variables
                if self._has_recorders:
                    self._worker.send(_START_RECORDERS)
                self._worker.send(f"{__name__}.prepare")
            return self._worker

    def start_early(self, words: Collection[str], *, is_sweep: bool) -> None:
        """Before the config is composed: MLflow's import is the longest wait of a cached run."""
        if _NO_TRACKING & {*words}:
            return
        with self._lock:
            if is_sweep and cores() >= 8 and not self._has_recorders:
                self._has_recorders = True
                if self._worker:
                    self._worker.send(_START_RECORDERS)
            self.start()

    def open(self, store: str) -> None:
        """Before using a store. If its file was deleted, MLflow would go on with the lost one."""
        file = sqlite_store.file_of(store)
        with self._lock:
            if file and self._inodes.get(file) not in (None, _inode(file)):
                self.close()
            self.start()
            if file:
                self._inodes.setdefault(file, None)

    def send(self, name: str, *arguments: object) -> None:
        with self._lock:
            self.start().send(f"trtflow.{name}", *arguments)

    def call(self, name: str, *arguments: object) -> Any:
        with self._lock:
            try:
                return self.start().call(f"trtflow.{name}", *arguments)
            except Crashed as error:
                raise TrtflowError(f"MLflow {error}") from None
            finally:
                self._inodes = {file: inode or _inode(file) for file, inode in self._inodes.items()}

    def ask(self, name: str, store: "Store", *arguments: object) -> Any:
        """Call a function of `mlflow_store`, whose last argument is the store's URI."""
        self.open(uri := store_uri(store))
        return self.call(f"sources.mlflow_store.{name}", *arguments, uri)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker, self._inodes = None, {}


def _inode(file: Path) -> int | None:
    with suppress(OSError):
        return file.stat().st_ino
    return None


mlflow_worker = MLflowWorker()
atexit.register(mlflow_worker.close)
forget_after_fork(lambda: setattr(mlflow_worker, "_worker", None))


def prepare() -> None:
    """The worker's first call."""
    # MLflow's own default is to retry a server that is down for over four minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    # Recording needs none of these, and mlflow-skinny runs without them. docs/measurements.md has the gain.
    stand_ins: dict[str, Any] = dict.fromkeys(("numpy", "pandas", "pyarrow", "scipy"))
    stand_ins["fastapi"] = SimpleNamespace(HTTPException=RuntimeError)  # for its gateway server
    unneeded = stand_ins.keys() - sys.modules.keys()
    sys.modules.update({name: stand_ins[name] for name in unneeded})
    gc.disable()  # the import makes many objects, which all stay
    try:
        import mlflow  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
        for name in unneeded:
            del sys.modules[name]
