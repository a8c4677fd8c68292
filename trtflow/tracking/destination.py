"""Where a run is recorded, and under what name."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtflow.artifacts import Settings
from trtflow.records.result import Result
from trtflow.sources import mlflow_store

RUN_FILE = ".mlflow-run"
"""Holds the folder's run from the moment it opens, so that a second try makes no second run."""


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
        store = mlflow_store.store_uri(settings.store)
        return cls(store, tracking.experiment, output_dir, tracking.log_engines, tracking.log_data)


def not_uploaded(to: Destination, result: Result) -> str | None:
    """Why a recorded run's samples are not in MLflow, if they were asked for. A function's never are."""
    data, is_stored = result.data, result.mlflow and result.mlflow.data_uri
    if is_stored or not (to.log_data and data and Path(data.uri).is_absolute()):
        return None
    why = f"{data.uri} has changed, or names files outside its folder"
    return f"the samples are not uploaded: {why}."


def run_name(config: Mapping[str, Any]) -> str:
    subject = Path(
        str(config.get("model") or config.get("engine") or config.get("run") or "demo")
    ).stem
    pipeline = Path(config.get("pipeline", "default")).stem
    return (
        f"{subject} {config.get('precision')}" if pipeline == "default" else f"{pipeline} {subject}"
    )
