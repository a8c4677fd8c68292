"""Letting one process have a machine or a GPU to itself, while it takes timings.

Any number may be `working`; one that wants to be `alone` waits for those, and keeps new ones out.
Each holds a lock file of its own, so a process that is killed blocks nobody.
"""

import getpass
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


class TimingLock:
    def __init__(self, resource: str) -> None:
        # On this machine's own disk: what happens on other nodes disturbs nothing here.
        self._folder = Path(tempfile.gettempdir()) / f"trtflow-{getpass.getuser()}"
        self._name = hashlib.sha256(os.fsencode(resource)).hexdigest()[:16]
        self._busy: FileLock | None = None

    def _hold(self, kind: str) -> FileLock:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        lock = FileLock(self._folder / f"{self._name}.{uuid.uuid4().hex}.{kind}")
        lock.acquire()
        return lock

    @staticmethod
    def _drop(lock: FileLock | None) -> None:
        if lock:
            lock.release()
            with suppress(OSError):
                Path(lock.lock_file).unlink()

    def _all_free(self, kind: str, *, wait: bool) -> bool:
        for path in self._folder.glob(f"{self._name}.*.{kind}"):
            lock = FileLock(path)
            try:
                lock.acquire(blocking=wait, poll_interval=0.02)
            except Timeout:
                return False
            self._drop(lock)
        return True

    def count_working(self) -> int:
        return len(list(self._folder.glob(f"{self._name}.*.busy")))

    def _start_work(self) -> None:
        while self._busy is None:
            self._all_free("waiting", wait=True)
            self._busy = self._hold("busy")
            if not self._all_free("waiting", wait=False):
                self._stop_work()

    def _stop_work(self) -> None:
        self._drop(self._busy)
        self._busy = None

    @contextmanager
    def working(self) -> Iterator[None]:
        self._start_work()
        try:
            yield
        finally:
            self._stop_work()

    @contextmanager
    def alone(self) -> Iterator[None]:
        was_working, waiting = self._busy is not None, self._hold("waiting")
        self._stop_work()
        try:
            with FileLock(self._folder / f"{self._name}.turn"):
                self._all_free("busy", wait=True)
                yield
        finally:
            self._drop(waiting)
        if was_working:
            self._start_work()
