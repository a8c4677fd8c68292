"""Opening an MLflow store and its experiments. Runs in the tracking worker."""

import functools
import getpass
import importlib
import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock

from trtflow.flow.digest import digest
from trtflow.sources import mlflow_store, sqlite_store
from trtflow.system.errors import TrtflowError
from trtflow.tracking.destination import Destination

_MODELS = "trtflow-models"
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def lock(store: str, purpose: str = "store") -> FileLock:
    """One holder at a time on this machine, or for an SQLite file, on any that shares it."""
    path = sqlite_store.file_of(store) or Path(tempfile.gettempdir()) / digest(
        (store, getpass.getuser())
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.{purpose}.lock"))


@functools.cache
def client(store: str) -> Any:
    if (file := sqlite_store.file_of(store)) and sqlite_store.is_made(file):
        return mlflow_store.client(store)
    if store.startswith(_DATABASES):  # most of the time that opening takes, and it needs no lock
        importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
    with lock(store):  # processes that create an SQLite store together corrupt it
        return mlflow_store.client(store)


def artifacts(client: Any, run: Any) -> Any:
    """The client's own methods remember a run's place by its id, also after the store has moved."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(run.info.artifact_uri, tracking_uri=client.tracking_uri)


def experiment_id(to: Destination, name: str | None = None) -> str:
    from mlflow.exceptions import MlflowException

    name, is_id = mlflow_store.experiment_in_force(name or to.experiment)
    if is_id:
        return name
    if _is_databricks(to) and not name.startswith("/"):
        raise TrtflowError(
            "on Databricks, an experiment is a path in the workspace:  tracking.experiment=/Users/YOU/trtflow"
        )
    store = client(to.store)
    if (found := store.get_experiment_by_name(name)) is None:
        try:
            tags = {sqlite_store.BESIDE: "true"} if sqlite_store.file_of(to.store) else {}
            return str(store.create_experiment(name, artifact_location(to), tags))
        except MlflowException:  # another process may have been first
            if (found := store.get_experiment_by_name(name)) is None:
                raise
    if found.lifecycle_stage != "active":
        raise TrtflowError(
            f'the experiment "{name}" is deleted. Restore it, with MLFLOW_TRACKING_URI set to the'
            f" store:  mlflow experiments restore -x {found.experiment_id}"
        )
    return str(found.experiment_id)


def models_experiment_id(to: Destination) -> str:
    """Of the experiment that keeps ONNX models. On Databricks it is beside the runs' own."""
    if not _is_databricks(to):
        return experiment_id(to, _MODELS)
    own = client(to.store).get_experiment(experiment_id(to)).name
    return experiment_id(to, f"{own.rpartition('/')[0]}/{_MODELS}")


def _is_databricks(to: Destination) -> bool:
    return to.store.startswith("databricks")


def artifact_location(to: Destination) -> str | None:
    """A server chooses for itself; a bare database would use the working folder."""
    if not to.store.startswith(_DATABASES):
        return None
    file = sqlite_store.file_of(to.store)
    home = file.parent if file else to.output_dir
    return (home / sqlite_store.ARTIFACTS).as_uri()
