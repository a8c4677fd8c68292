"""One thread for the work on an engine that no caller should wait for."""

import queue
import threading
from collections.abc import Callable

from trtflow.runtime import cuda


class Background:
    def __init__(self, device: cuda.Device) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.add = self._jobs.put
        self._thread = threading.Thread(
            target=self._work, args=[device], name="trtflow", daemon=True
        )
        self._thread.start()

    def _work(self, device: cuda.Device) -> None:
        with device:
            cuda.ignore_captures()
            while job := self._jobs.get():
                job()
                del job  # or it would keep its slot alive

    def close(self) -> None:
        """Waits for the jobs that are left: Python must not end while TensorRT compiles."""
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
