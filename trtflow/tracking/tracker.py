"""The caller's side of MLflow.

MLflow runs in a worker. Its slow import then overlaps the pipeline, its global state stays apart
from the user's, and if this process is killed the worker still closes the open runs.
"""

import atexit
import os
import re
import threading
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from trtflow import sources
from trtflow.flow.errors import TrtflowError
from trtflow.flow.worker import Crashed, Worker, forget_after_fork

if TYPE_CHECKING:  # the worker starts before these are imported
    from trtflow.result import Tracked
    from trtflow.tracking.destination import Destination

_RELEVANT = re.compile("^(MLFLOW|AWS|AZURE|GOOGLE|DATABRICKS)_|(?i:_proxy)$")


class Tracker:
    """One worker serves a process, for as long as its environment stays the same."""

    _lock = threading.RLock()
    _worker: Worker | None = None
    _made_for: object = None

    _stores: ClassVar[set[str]] = set()

    @classmethod
    def start(cls) -> Worker:
        variables = {name: value for name, value in os.environ.items() if _RELEVANT.search(name)}
        with cls._lock:
            if not (cls._worker and cls._worker.alive and cls._made_for == variables):
                cls.close()
                cls._worker, cls._made_for = Worker(), variables
                cls._worker.send("trtflow.tracking.store.prepare")
            return cls._worker

    @classmethod
    def start_early(cls, words: Collection[str]) -> None:
        """Before the config is composed: MLflow's import is the longest wait of a cached run."""
        if not {"tracking.enabled=false", "--version", "--cfg", "-c"} & {*words}:
            cls.start()

    @classmethod
    def close(cls) -> None:
        if cls._worker:
            cls._worker.close()
        cls._worker, cls._stores = None, set()

    def send(self, name: str, *arguments: object) -> None:
        with self._lock:
            self.start().send(f"trtflow.tracking.{name}", *arguments)

    def call(self, name: str, *arguments: object) -> Any:
        with self._lock:
            try:
                return self.start().call(f"trtflow.tracking.{name}", *arguments)
            except Crashed as error:
                raise TrtflowError(f"MLflow {error}") from None

    def begin(self, to: "Destination", folder: Path, name: str, parent: str | None = None) -> None:
        """Open a run, without waiting. If that fails, `record` tries again."""
        file = sources.sqlite_file(to.store)
        if to.store in self._stores and file and not file.exists():
            self.close()  # the store was deleted, and MLflow would go on writing to the lost file
        self.send("runs.begin", to, folder, name, parent)
        self._stores.add(to.store)

    def record(
        self, to: "Destination", folder: Path, name: str | None = None, parent: str | None = None
    ) -> "Tracked":
        tracked: Tracked = self.call("runs.record", to, folder, name, parent)
        return tracked

    def register(self, store: str, run_id: str, name: str) -> str:
        return str(self.call("registry.register", store, run_id, name))


atexit.register(Tracker.close)
forget_after_fork(lambda: setattr(Tracker, "_worker", None))
