"""Recording a run as it starts and ends. A failure to do so costs it nothing."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtflow.artifacts import Settings
from trtflow.flow.hooks import Hook
from trtflow.records.result import Failure, Result
from trtflow.system.errors import TrtflowError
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
        if self._register and not (result := Result.read(folder)).error:
            try:
                register(self._to, result, self._register)
            except TrtflowError as error:  # the run's error, which takes nothing from its engine
                replace(result, error=Failure("register", str(error))).write()


def register(to: Destination, result: Result, name: str) -> None:
    if not result.mlflow:
        raise TrtflowError("the run is not in MLflow. Upload it, then use pipeline=register.")
    uri = tracker.register(to.store, result.mlflow.run_id, name)
    replace(result, mlflow=replace(result.mlflow, registered=uri)).write()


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
