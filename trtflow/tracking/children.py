"""A parent run and its children. Runs in the tracking worker."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trtflow.records.result import FILE, Result, Tracked
from trtflow.sources.lookup import results_in
from trtflow.system.timing_lock import TimingLock
from trtflow.tracking import fields, recorders, runs, store
from trtflow.tracking.destination import Destination

_uploads = ThreadPoolExecutor(6)
_pending: dict[Path, list[Future[None]]] = {}
_failing: set[Path] = set()


def record_later(to: Destination, parent: Path, folder: Path, name: str) -> None:
    def record() -> None:
        if parent in _failing:  # with the server down, each would wait out its own retries
            return
        try:
            with TimingLock(str(parent)).working():
                recorders.record(to, folder, name, runs.begin(to, parent, "sweep", None))
        except Exception:  # `settle` tries again, and reports
            _failing.add(parent)

    _pending.setdefault(parent, []).append(_uploads.submit(record))


def settle(to: Destination, parent: Path, best: list[Path]) -> None:
    """Wait for the children, try again those that failed, and add the best ones' engines."""
    wait(_pending.pop(parent, []))
    _failing.discard(parent)
    recorded = Result.read(parent).mlflow if (parent / FILE).exists() else None
    is_closed = recorded and recorded.tracking_uri == to.store
    parent_id = recorded.run_id if recorded and is_closed else runs.begin(to, parent, "sweep", None)
    for name, result in results_in(parent).items():
        if not (result.mlflow and result.mlflow.tracking_uri == to.store):
            runs.record(to, result.folder, name, parent_id)
    if ids := [tracked.run_id for each in best if (tracked := Result.read(each).mlflow)]:
        store.client(to.store).set_tag(parent_id, "trtflow.best", ",".join(ids))
    for folder in best if to.log_engines == "best" else ():
        runs.record(replace(to, log_engines="all"), folder, None, parent_id)


def close_parent(
    to: Destination, folder: Path, best: list[Path], status: str, command: str
) -> Tracked:
    results, client = results_in(folder).values(), store.client(to.store)
    started = min((each.started for each in results), default=0)
    ended = max((each.started + each.seconds for each in results), default=0)
    run_id = runs.begin(to, folder, "sweep", None, started)
    try:
        settle(to, folder, best)
        metrics = fields.metrics(Result.read(best[0])) if len(best) == 1 else {}
        tags = {
            "trtflow.command": command[:5000],
            "trtflow.folder": str(folder),
            "trtflow.sweep": "true",
        }
        tags |= fields.sweep_tags(results_in(folder), best)
        runs.log_fields(
            client, run_id, {}, {f"best.{key}"[:250]: value for key, value in metrics.items()}, tags
        )
        runs.log_records(store.artifacts(client, client.get_run(run_id)), folder)
    except Exception:
        with suppress(Exception):
            runs.end(to, run_id, "FAILED")
        raise
    runs.end(to, run_id, status, ended)
    return Tracked(run_id, to.store, experiment_id=client.get_run(run_id).info.experiment_id)
