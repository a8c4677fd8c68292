"""Asking MLflow's worker to record, close and register runs."""

import time
from collections.abc import Iterable
from pathlib import Path

from trtflow.records.result import Result, Tracked
from trtflow.sources.mlflow_worker import mlflow_worker
from trtflow.tracking.destination import Destination


def begin(to: Destination, folder: Path, name: str) -> None:
    """Open a run, without waiting. If that fails, `record` tries again."""
    mlflow_worker.open(to.store)
    mlflow_worker.send("tracking.recorders.open_store", to.store)
    mlflow_worker.send("tracking.runs.begin", to, folder, name, None, time.time())


def record(to: Destination, folder: Path) -> Tracked:
    tracked: Tracked = mlflow_worker.call("tracking.runs.record", to, folder, None, None)
    return tracked


def record_child(to: Destination, parent: Path, folder: Path, name: str) -> None:
    """Without waiting; `settle` and `close_parent` do that."""
    mlflow_worker.send("tracking.children.record_later", to, parent, folder, name)


def settle(to: Destination, parent: Path) -> None:
    mlflow_worker.call("tracking.children.settle", to, parent, [])


def status_of(children: Iterable[Result]) -> str:
    return "FAILED" if any(child.error for child in children) else "FINISHED"


def close_parent(
    to: Destination, folder: Path, best: list[Path], status: str, command: str
) -> Tracked:
    tracked: Tracked = mlflow_worker.call(
        "tracking.children.close_parent", to, folder, best, status, command
    )
    return tracked


def register(store: str, run_id: str, name: str, *, roll_back: bool = False) -> str:
    return str(mlflow_worker.call("tracking.registry.register", store, run_id, name, roll_back))
