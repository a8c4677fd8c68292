"""More processes that record a sweep's variants. Runs in the tracking worker.

MLflow spends a record's time in Python, so the threads of one process would take turns.
"""

import queue
import threading
from contextlib import suppress
from typing import Any

from trtflow.system.errors import TrtflowError
from trtflow.system.worker import Worker

AT_ONCE = 6
_unopened: list[Worker] = []
_idle: queue.SimpleQueue[Worker | None] = queue.SimpleQueue()
"""None stands for a thread of this process."""
for _ in range(AT_ONCE):
    _idle.put(None)


def start(count: int) -> None:
    """Before this process imports MLflow, so that all do it side by side."""
    for _ in range(count):
        _idle.get()
        _unopened.append(recorder := Worker())
        recorder.send("trtflow.sources.mlflow_worker.prepare")


def open_store(uri: str) -> None:
    """A recorder gets work only once it has the store open, so no record waits for it."""

    def open_in(recorder: Worker) -> None:
        with suppress(TrtflowError):  # a record says what is wrong
            recorder.call(f"{__name__}.load", uri)
        _release(recorder)

    while _unopened:
        threading.Thread(target=open_in, args=[_unopened.pop()], daemon=True).start()


def load(uri: str) -> None:
    from trtflow.tracking import runs, store  # noqa: F401

    store.client(uri)


def record(*arguments: Any) -> None:
    """`runs.record`, in the process that has been idle for longest."""
    from trtflow.tracking import runs

    recorder = _idle.get()
    try:
        if recorder:
            recorder.call(f"{runs.__name__}.record", *arguments)
        else:
            runs.record(*arguments)
    finally:
        _release(recorder)


def _release(recorder: Worker | None) -> None:
    _idle.put(recorder if recorder and recorder.alive else None)
