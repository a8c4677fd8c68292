"""Recording a run's folder in MLflow. Runs in the tracking worker."""

import tempfile
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtflow.artifacts import Model
from trtflow.config.settings import Preprocess, Sampling
from trtflow.flow.cache import Cache
from trtflow.flow.context import Context
from trtflow.graph.weights import hash_of
from trtflow.records.manifest import kernels_path, manifest_path, read_manifest
from trtflow.records.result import DERIVED, FILE, SWEEP_FILE, Result, Tracked
from trtflow.sources import mlflow_store
from trtflow.system import files, worker
from trtflow.system.errors import TrtflowError
from trtflow.tracking import fields, store
from trtflow.tracking.destination import RUN_FILE, Destination, not_uploaded, run_name

if TYPE_CHECKING:  # it imports NumPy, which only `log_data` needs
    from trtflow.samples.data import Data

_RECORDS = (".log", ".html", ".yaml", ".json", ".csv", ".cache")
_open: dict[str, str] = {}  # run id to store
_opening = threading.Lock()


def _close_open_runs() -> None:
    _opening.acquire()  # and never released: no run opens after this
    for run_id, uri in list(_open.items()):
        with suppress(Exception):
            store.client(uri).set_terminated(run_id, "KILLED")


worker.on_orphaned.append(_close_open_runs)


def begin(to: Destination, folder: Path, name: str, parent: str | None, started: float = 0) -> str:
    """`started` is when the run began, which is earlier than now; 0 if that is not known."""
    from mlflow.exceptions import MlflowException

    client, marker = store.client(to.store), folder / RUN_FILE
    if marker.exists() and (run_id := marker.read_text()) in _open:
        return run_id
    experiment = store.experiment_id(to)
    with _opening:
        try:
            run_id = marker.read_text()
            client.update_run(run_id, status="RUNNING")
        except (FileNotFoundError, MlflowException) as error:
            if getattr(error, "error_code", "") == "INTERNAL_ERROR":  # the server is down
                raise
            tags = {"mlflow.parentRunId": parent} if parent else {}
            run_id = client.create_run(experiment, _ms(started), tags, name).info.run_id
        _open[run_id] = to.store
        files.write_text(marker, run_id)
    return str(run_id)


def _ms(seconds: float) -> int | None:
    """None stands for now."""
    return round(seconds * 1000) or None


def end(to: Destination, run_id: str, status: str, ended: float = 0) -> None:
    store.client(to.store).set_terminated(run_id, status, _ms(ended))
    with _opening:  # a run that `_close_open_runs` marks KILLED must not be saved as recorded
        _open.pop(run_id, None)


def log_fields(
    client: Any,
    run_id: str,
    params: Mapping[str, str],
    metrics: Mapping[str, float],
    tags: Mapping[str, str],
) -> None:
    from mlflow.entities import Metric, Param, RunTag

    now = int(time.time() * 1000)
    client.log_batch(
        run_id,
        [Metric(key, float(value), now, 0) for key, value in metrics.items()],
        [Param(*item) for item in params.items()],
        [RunTag(*item) for item in tags.items()],
    )


def _run_for(to: Destination, result: Result, name: str, parent: str | None) -> Any:
    """A run keeps its engine, which may be registered. A resumed search's other one gets a child."""
    run_id = begin(to, result.folder, name, parent, result.started)
    run = store.client(to.store).get_run(run_id)
    held = (
        run.data.tags.get(fields.ENGINE) if run.data.tags.get(fields.STATUS) != "failed" else None
    )
    if not held or (result.engine and result.engine.sha256 == held):
        return run
    end(to, run_id, "FINISHED", (run.info.end_time or 0) / 1000)
    (result.folder / RUN_FILE).unlink()
    return _run_for(to, result, name, parent or run_id)


def record(to: Destination, folder: Path, name: str | None, parent: str | None) -> Tracked:
    result = Result.read(folder)
    recorded = _run_for(to, result, name or run_name(result.config), parent)
    client, run_id = store.client(to.store), recorded.info.run_id
    try:
        artifacts = store.artifacts(client, recorded)
        wanted = to.log_engines == "all" or (
            to.log_engines == "best" and not parent and result.status == "verified"
        )
        with ThreadPoolExecutor(1) as pool:  # the two large files go side by side
            source = None
            if result.model and not result.encrypted:
                source = pool.submit(_store_model, to, result.model, folder)
            tracked = Tracked(
                run_id,
                to.store,
                model_uri=_log_engine(artifacts, run_id, result) if wanted else None,
                source_uri=source.result() if source else None,
                data_uri=_log_data(artifacts, run_id, result) if to.log_data else None,
                experiment_id=recorded.info.experiment_id,
            )
        tags = fields.tags(result) | {"trtflow.model.stored": tracked.source_uri or ""}
        logged = recorded.data.params  # by an earlier attempt; params can't change
        metrics = fields.metrics(result).items()
        new = {key: value for key, value in metrics if recorded.data.metrics.get(key) != value}
        log_fields(client, run_id, fields.run_params(result) | logged, new, tags)
        result = replace(result, mlflow=tracked)
        warnings = dict.fromkeys((*result.warnings, *not_uploaded(to, result)))
        result = replace(result, warnings=tuple(warnings))
        log_records(artifacts, folder, result)
    except Exception:
        with suppress(Exception):
            end(to, run_id, "FAILED")
        raise
    end(
        to,
        run_id,
        "FINISHED" if not result.error else "KILLED" if result.error.interrupted else "FAILED",
        result.started + result.seconds,
    )
    result.write()
    _mark_verified(to, result)
    return tracked


def log_records(artifacts: Any, folder: Path, result: Result | None = None) -> None:
    """The folder's small files: logs, configs, reports, and the result as it will be on disk."""
    with tempfile.TemporaryDirectory() as name:
        staged = Path(name)
        for file in folder.iterdir():
            if file.suffix in _RECORDS and file.name not in (FILE, SWEEP_FILE):
                files.link(file, staged / file.name)
        for file in folder.glob(".hydra/*.yaml"):
            files.link(file, staged / "hydra" / file.name)
        if result:
            result.write(staged)
        artifacts.log_artifacts(name)


def _log_files(artifacts: Any, named: Mapping[str, Path], under: str, scratch: Path) -> None:
    """As a folder of links, which a local store copies faster than single files."""
    with tempfile.TemporaryDirectory(prefix=".upload", dir=scratch) as folder:
        for name, file in named.items():
            files.symlink(file, Path(folder) / name)
        artifacts.log_artifacts(folder, under)


def _log_engine(artifacts: Any, run_id: str, result: Result) -> str | None:
    """The engine and its manifest, as an MLflow model."""
    from trtflow.tracking.flavor import write_model

    if (
        not result.engine
        or result.status == "failed"
        or not result.engine.path.is_relative_to(result.folder)
    ):
        return None
    path = result.engine.path
    manifest = read_manifest(path)
    assert manifest is not None
    parts = [path, manifest_path(path), *map(path.with_name, manifest.weights)]
    if kernels_path(path).exists():
        parts.append(kernels_path(path))
    _log_files(artifacts, {file.name: file for file in parts}, "model", result.folder)
    # MLmodel goes last: a model that has one is whole.
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), path.name, manifest, run_id)
        artifacts.log_artifacts(folder, "model")
    return f"runs:/{run_id}/model"


def _store_model(to: Destination, model: Model, scratch: Path) -> str | None:
    """A local or derived model is kept once for each content hash, in a run of its own."""
    path = scratch / DERIVED if model.is_derived else Path(model.uri)
    if not path.is_absolute():
        return model.uri
    client, experiment = store.client(to.store), store.models_experiment_id(to)

    def stored() -> str | None:
        query = f"tags.sha256 = '{model.sha256}' and attributes.status = 'FINISHED'"
        found = client.search_runs([experiment], query, max_results=1)
        return f"runs:/{found[0].info.run_id}/onnx/{found[0].data.tags['file']}" if found else None

    weights = [path.parent / name for name in model.weights]

    def is_as_it_was_read() -> bool:
        return path.is_file() and hash_of(path, weights) == model.sha256

    if uri := stored():
        return uri
    with store.lock(to.store, "models"):
        if uri := stored():  # by whoever held the lock
            return uri
        if not is_as_it_was_read():
            return None
        with _opening:
            tags = {"sha256": model.sha256, "file": "model.onnx"}
            run = client.create_run(experiment, tags=tags, run_name=Path(model.uri).name)
            run_id = run.info.run_id
            _open[run_id] = to.store
        named = dict(zip((tags["file"], *model.weights), (path, *weights), strict=True))
        _log_files(store.artifacts(client, run), named, "onnx", scratch)
        is_whole = is_as_it_was_read()
        end(to, run_id, "FINISHED" if is_whole else "FAILED")
    return f"runs:/{run_id}/onnx/{tags['file']}" if is_whole else None


def _log_data(artifacts: Any, run_id: str, result: Result) -> str | None:
    from trtflow.samples.files.listing import list_samples

    path = Path(result.data.uri) if result.data else None
    if path is None or not path.exists() or not (data := _unchanged(path, result)):
        return None
    if path.is_dir():
        samples = list_samples(path).sample_files
    elif data.chosen and not data.chosen.is_portable:
        return None
    else:  # a table's files keep their places beside it
        samples = [path, *(data.chosen.files if data.chosen else ())]
    named = {file.relative_to(path.parent).as_posix(): file for file in samples}
    _log_files(artifacts, named, "data", result.folder)
    return f"runs:/{run_id}/data/{path.name}"


def _unchanged(data: Path, result: Result) -> "Data | None":
    """A run may be uploaded long after it read its samples."""
    from trtflow.samples.data import data_of

    how = result.model and result.model.preprocessing
    seed = result.validation.seed if result.validation else result.config.get("seed", 0)
    sampling = Sampling(str(data), seed, how.settings if how else Preprocess())
    try:
        now = data_of(sampling, None, Context(result.folder, Cache(result.folder, 0)))
    except TrtflowError:
        return None
    return now if now and result.data and now.sha256 == result.data.sha256 else None


def _mark_verified(to: Destination, result: Result) -> None:
    """Point from the run that built an engine to the run that checked it."""
    given = str(result.config.get("engine") or "")
    if result.validation and result.mlflow and mlflow_store.is_mlflow(given):
        with suppress(Exception):  # that run may be deleted, or another user's
            key = f"trtflow.{result.status}_by"
            store.client(to.store).set_tag(
                mlflow_store.run_id_of(given, to.store), key, result.mlflow.run_id
            )
