"""The caller's side of MLflow.

MLflow runs in a worker. Its slow import then overlaps the pipeline, its global state stays apart
from the user's, and if this process is killed the worker still closes the open runs.
"""

import atexit
import os
import re
import shlex
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from trtflow import sources
from trtflow.artifacts import Settings
from trtflow.flow.errors import TrtflowError
from trtflow.flow.hooks import Hook
from trtflow.flow.worker import Crashed, Worker, forget_after_fork
from trtflow.result import Failure, Result, Tracked

RUN_FILE = ".mlflow-run"
"""Holds the folder's run from the moment it opens, so that a second try makes no second run."""
_RELEVANT = re.compile("^(MLFLOW|AWS|AZURE|GOOGLE|DATABRICKS)_|(?i:_proxy)$")


@dataclass(frozen=True)
class Destination:
    store: str
    experiment: str | None
    output_dir: Path
    log_engines: str = "all"
    log_data: bool = False

    @classmethod
    def of(cls, settings: Settings) -> "Destination":
        tracking, output_dir = settings.tracking, settings.output_dir.absolute()
        store = sources.store_uri(tracking.uri, output_dir)
        return cls(store, tracking.experiment, output_dir, tracking.log_engines, tracking.log_data)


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

    def begin(self, to: Destination, folder: Path, name: str, parent: str | None = None) -> None:
        """Open a run, without waiting. If that fails, `record` tries again."""
        file = sources.sqlite_file(to.store)
        if to.store in self._stores and file and not file.exists():
            self.close()  # the store was deleted, and MLflow would go on writing to the lost file
        self.send("runs.begin", to, folder, name, parent)
        self._stores.add(to.store)

    def record(
        self, to: Destination, folder: Path, name: str | None = None, parent: str | None = None
    ) -> Tracked:
        tracked: Tracked = self.call("runs.record", to, folder, name, parent)
        return tracked

    def register(self, store: str, run_id: str, name: str) -> str:
        return str(self.call("registry.register", store, run_id, name))


atexit.register(Tracker.close)
forget_after_fork(lambda: setattr(Tracker, "_worker", None))


def not_recorded(to: Destination, folder: Path, error: Exception) -> str:
    command = [
        "python",
        "-m",
        "trtflow",
        "pipeline=upload",
        f"run={folder}",
        f"tracking.uri={to.store}",
    ]
    command += [f"tracking.experiment={to.experiment}"] if to.experiment else []
    reason = " ".join(str(error).split())[:300]
    return f"not recorded in MLflow, but whole on disk: {reason}\n  To upload it:  {shlex.join(command)}"


def run_name(config: Mapping[str, Any]) -> str:
    subject = Path(
        str(config.get("model") or config.get("engine") or config.get("run") or "demo")
    ).stem
    pipeline = Path(config.get("pipeline", "default")).stem
    return (
        f"{subject} {config.get('precision')}" if pipeline == "default" else f"{pipeline} {subject}"
    )


class MLflowHook(Hook):
    def __init__(self, settings: Settings) -> None:
        self._to, self._register = Destination.of(settings), settings.register

    def run_started(self, folder: Path, config: Mapping[str, Any]) -> None:
        Tracker().begin(self._to, folder, run_name(config))

    def run_finished(self, folder: Path) -> None:
        try:
            Tracker().record(self._to, folder)
        except TrtflowError as error:
            result = Result.read(folder)
            replace(
                result, warnings=(*result.warnings, not_recorded(self._to, folder, error))
            ).write()
        if self._register:
            register(self._to, Result.read(folder), self._register)


def register(to: Destination, result: Result, name: str) -> Result:
    """A refusal is the run's error, but takes nothing from its engine."""
    if result.error:
        return result
    try:
        if not result.mlflow:
            raise TrtflowError("the run is not in MLflow. Upload it, then use pipeline=register.")
        uri = Tracker().register(to.store, result.mlflow.run_id, name)
        result = replace(result, mlflow=replace(result.mlflow, registered=uri))
    except TrtflowError as error:
        result = replace(result, error=Failure("register", str(error)))
    result.write()
    return result
