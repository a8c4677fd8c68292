"""Recording a run as it starts and ends. A failure to do so costs it nothing."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtflow.artifacts import Settings
from trtflow.flow.errors import TrtflowError
from trtflow.flow.hooks import Hook
from trtflow.result import Failure, Result
from trtflow.tracking import tracker
from trtflow.tracking.destination import Destination, run_name


class MLflowHook(Hook):
    def __init__(self, settings: Settings) -> None:
        self._to, self._register = Destination.of(settings), settings.register

    def run_started(self, folder: Path, config: Mapping[str, Any]) -> None:
        tracker.begin(self._to, folder, run_name(config))

    def run_finished(self, folder: Path) -> None:
        try:
            tracker.record(self._to, folder)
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
        uri = tracker.register(to.store, result.mlflow.run_id, name)
        result = replace(result, mlflow=replace(result.mlflow, registered=uri))
    except TrtflowError as error:
        result = replace(result, error=Failure("register", str(error)))
    result.write()
    return result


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
