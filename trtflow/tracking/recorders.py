"""Two more processes that record a sweep's variants in an SQLite store. Runs in the tracking worker.

There a record's time is spent in Python, so threads would take turns. SQLite has one writer at a
time, and more processes gain nothing. With a server the time is spent waiting, and threads will do.
"""

import queue
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trtflow.sources import sqlite_store
from trtflow.system.errors import TrtflowError
from trtflow.system.worker import Worker

if TYPE_CHECKING:  # its import would delay the start of the recorders
    from trtflow.tracking.destination import Destination

_RECORDERS = 2
_unopened: list[Worker] = []
_idle: queue.SimpleQueue[Worker | None] = queue.SimpleQueue()
"""None stands for a thread of this process."""
for _ in range(_RECORDERS + 1):
    _idle.put(None)


def start() -> None:
    """Before this process imports MLflow, so that all do it side by side."""
    for _ in range(_RECORDERS):
        _idle.get()
        _unopened.append(recorder := Worker())
        recorder.send("trtflow.sources.mlflow_worker.prepare")


def open_store(uri: str) -> None:
    """A recorder gets work only once it has the store open, so no record waits for it."""

    def open_in(recorder: Worker) -> None:
        if sqlite_store.file_of(uri):
            with suppress(TrtflowError):  # a record says what is wrong
                recorder.call(f"{__name__}.load", uri)
        else:
            recorder.stop()
        _release(recorder)

    while _unopened:
        threading.Thread(target=open_in, args=[_unopened.pop()], daemon=True).start()


def load(uri: str) -> None:
    from trtflow.tracking import runs, store  # noqa: F401

    store.client(uri)


def record(to: "Destination", folder: Path, name: str, parent: str) -> None:
    """`runs.record`, in the process that has been idle for longest."""
    from trtflow.tracking import runs

    if not sqlite_store.file_of(to.store):
        runs.record(to, folder, name, parent)
        return
    recorder = _idle.get()
    try:
        if recorder:
            recorder.call(f"{runs.__name__}.record", to, folder, name, parent)
        else:
            runs.record(to, folder, name, parent)
    finally:
        _release(recorder)


def _release(recorder: Worker | None) -> None:
    _idle.put(recorder if recorder and recorder.alive else None)
