"""Where a run is recorded, and under what name."""

from collections.abc import Iterator, Mapping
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


def not_uploaded(to: Destination, result: Result) -> Iterator[str]:
    """Why a recorded run's model, or samples that were asked for, are not in MLflow."""
    model, data, tracked = result.model, result.data, result.mlflow
    if tracked and model and not (tracked.source_uri or model.is_derived or result.encrypted):
        yield f"the model is not stored in MLflow: {model.uri} has changed, or is gone."
    # A function's samples are never uploaded.
    if tracked and to.log_data and data and Path(data.uri).is_absolute() and not tracked.data_uri:
        why = f"{data.uri} has changed, or names files outside its folder"
        yield f"the samples are not uploaded: {why}."


def run_name(config: Mapping[str, Any]) -> str:
    subject = Path(
        str(config.get("model") or config.get("engine") or config.get("run") or "demo")
    ).stem
    pipeline = Path(config.get("pipeline", "default")).stem
    return (
        f"{subject} {config.get('precision')}" if pipeline == "default" else f"{pipeline} {subject}"
    )
