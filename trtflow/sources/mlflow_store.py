"""Opening an MLflow store, and fetching from it. MLflow loads on first use."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtflow.sources import sqlite_store
from trtflow.system import secrets
from trtflow.system.errors import TrtflowError, describe

if TYPE_CHECKING:  # its import would delay the start of MLflow's worker
    from trtflow.config.settings import Store

_GRANTS_ACCESS = ("databricks", "uc:")  # registries whose files only they can give out


def is_mlflow(uri: str) -> bool:
    return uri.startswith(("runs:/", "models:/", "mlflow-artifacts:/"))


def store_uri(store: "Store") -> str:
    """The tracking URI in force, with its password hidden."""
    uri = store.uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri and "mlflow" in sys.modules and sys.modules["mlflow"].is_tracking_uri_set():
        uri = sys.modules["mlflow"].get_tracking_uri()
    if uri and re.fullmatch(r"[\w.-]+:\d+/?", uri):
        raise TrtflowError(
            f"the tracking URI {uri} lacks its scheme. Write http://{uri} or https://{uri}"
        )
    if not uri or (uri.endswith(".db") and "://" not in uri):
        return sqlite_store.uri_of(Path(uri) if uri else store.output_dir / sqlite_store.FILE)
    return sqlite_store.absolute(uri) if sqlite_store.file_of(uri) else str(secrets.hide(uri))


def client(store: str, *, existing: bool = False) -> Any:
    """Without `existing`, an SQLite file is made if there is none: hold the store's lock for that."""
    from mlflow import MlflowClient

    uri = secrets.reveal_uri(store)
    if file := sqlite_store.file_of(store):
        if not sqlite_store.is_made(file):
            if existing:
                raise TrtflowError(
                    f"there is no MLflow store at {file}\n"
                    "  Say where it is:  tracking.uri=URI, tracking_uri= to trtflow.load, or MLFLOW_TRACKING_URI"
                )
            sqlite_store.create(file, lambda new: MlflowClient(new, new))
        file = sqlite_store.follow_move(file, read_only=existing)
        uri = sqlite_store.for_sqlalchemy(file, store)
    return MlflowClient(uri)  # its registry is MLFLOW_REGISTRY_URI, or else the store's own


@contextmanager
def _fetching(uri: str, store: str) -> Iterator[Any]:
    opened = client(store, existing=True)
    try:
        yield opened
    except Exception as error:
        reason = secrets.scrub(" ".join(describe(error).split()))[:400]
        raise TrtflowError(f"cannot fetch {uri} from {store}: {reason}") from None


def _registered(client: Any, uri: str) -> tuple[Any, str] | None:
    """The model version that a URI names, and the path within it."""
    if match := re.fullmatch(r"models:/([^/@]+)@([^/]+)(/.*)?", uri):
        return client.get_model_version_by_alias(match[1], match[2]), match[3] or ""
    if match := re.fullmatch(r"models:/([^/@]+)/(\d+|latest)(/.*)?", uri):
        number = match[2]
        if number == "latest":
            number = max(
                int(v.version) for v in client.get_registered_model(match[1]).latest_versions
            )
        return client.get_model_version(match[1], number), match[3] or ""
    return None


def _logged_model(client: Any, uri: str) -> str | None:
    """Where its files are, if a URI names one of MLflow 3's logged models, by id or by its run."""
    if match := re.fullmatch(r"models:/(m-[^/@]+)(/.*)?", uri):
        return f"{client.get_logged_model(match[1]).artifact_location}{match[2] or ''}"
    if match := re.fullmatch(r"runs:/([^/]+)/([^/]+)(/.*)?", uri):
        outputs = client.get_run(match[1]).outputs
        for output in outputs.model_outputs if outputs else ():
            if (model := client.get_logged_model(output.model_id)).name == match[2]:
                return f"{model.artifact_location}{match[3] or ''}"
    return None


def fetch_mlflow(uri: str, folder: Path, store: str) -> Path:
    if re.fullmatch(r"models:/(?!m-)[^/@]*/?", uri):
        raise TrtflowError(
            f"{uri} names no version. Write models:/NAME@ALIAS or models:/NAME/NUMBER"
        )
    if re.fullmatch(r"runs:/[^/]*/?", uri):
        raise TrtflowError(f"{uri} names no file. Write runs:/RUN_ID/PATH")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    with _fetching(uri, store) as client:
        from mlflow.artifacts import download_artifacts

        # Looked up here: MLflow's download would ask the process's global store, not ours.
        if found := _registered(client, uri):
            version, within = found
            uri = f"models:/{version.name}/{version.version}{within}"
            if not client._registry_uri.startswith(_GRANTS_ACCESS):
                uri = client.get_model_version_download_uri(version.name, version.version) + within
        uri, registry = _logged_model(client, uri) or uri, client._registry_uri
        return Path(
            download_artifacts(
                uri, dst_path=str(folder), tracking_uri=client.tracking_uri, registry_uri=registry
            )
        )


def fetch_engine(uri: str, folder: Path, store: str) -> Path:
    """The folder with an engine and its manifest, for a run, a model or the engine's own URI."""
    uri = re.sub(r"(?<!:)/model\.[\w.]+$", "", uri.rstrip("/"))
    whole_run = re.fullmatch(r"runs:/[^/]+", uri)
    return fetch_mlflow(f"{uri}/model" if whole_run else uri, folder, store)


def run_id_of(uri: str, store: str) -> str | None:
    """The run that an MLflow URI comes from."""
    if match := re.match(r"runs:/([^/]+)", uri):
        return match[1]
    with _fetching(uri, store) as client:
        found = _registered(client, uri)
    return str(found[0].run_id) if found else None


def experiment_in_force(asked: str | None) -> tuple[str, bool]:
    """Its name, or its id, and whether it is the id."""
    if name := asked or os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        return name, False
    given = os.environ.get("MLFLOW_EXPERIMENT_ID")
    return given or "trtflow", bool(given)


def recorded_runs(
    parent: str | None, experiment: str | None, latest: int, store: str
) -> dict[str, str]:
    """Names by id: a run and its children; without a run, an experiment's latest."""
    with _fetching(parent or "the latest runs", store) as client:
        if parent:
            run = client.get_run(parent)
            query = f"tags.mlflow.parentRunId = '{run.info.run_id}'"
            runs = client.search_runs([run.info.experiment_id], query, max_results=5000)
            runs = [run, *runs]
        else:
            key, is_id = experiment_in_force(experiment)
            found = client.get_experiment(key) if is_id else client.get_experiment_by_name(key)
            runs = client.search_runs([found.experiment_id], max_results=latest) if found else []
    return {run.info.run_id: run.info.run_name for run in runs if "trtflow.status" in run.data.tags}
