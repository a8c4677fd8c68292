"""Sharing an engine between callers: a few batches run at once, and other calls wait in a queue.

A call that finds a free lane runs at once, in its own thread. No call waits for company: a batch
is whatever has gathered by the time that a lane comes free.
"""

import itertools
import threading
from concurrent.futures import Future
from typing import Any, NamedTuple

from trtflow.runtime.calls import Call, Start, company, outcomes
from trtflow.runtime.padding import Outputs
from trtflow.system.errors import TrtflowError

_MOST_QUEUED_BYTES = 2**29
_MOST_THREADS = 16  # more than the lanes, since a thread also runs its futures' callbacks
_LOOK_AHEAD = 512


class _Reply:
    """What a blocked caller waits on. It takes a fifth of a Future's time."""

    __slots__ = ("_done", "_outcome")

    def __init__(self) -> None:
        self._done = threading.Lock()
        self._done.acquire()

    def set_running_or_notify_cancel(self) -> bool:
        return True

    def set_result(self, outcome: Any) -> None:
        self._outcome = outcome
        self._done.release()

    set_exception = set_result

    def result(self) -> Outputs:
        self._done.acquire()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class _Waiting(NamedTuple):
    start: Start
    """Held here and not by the lanes, so that an engine that nobody uses can be collected."""
    reply: "_Reply | Future[Outputs]"
    size: int


class Lanes:
    def __init__(self, count: int, max_queue: int) -> None:
        self._free, self._max_queue = count, max_queue
        self._lock = threading.Lock()
        self._work, self._room = threading.Condition(self._lock), threading.Condition(self._lock)
        self._queue: dict[Call, _Waiting] = {}
        self._threads: list[threading.Thread] = []
        self._bytes = self._idle = 0
        self._closed = False

    def run(self, start: Start, call: Call) -> Outputs:
        with self._lock:
            if is_first := self._free > 0 and not self._queue:
                self._free -= 1
        if is_first:
            try:
                return start([call]).finish()[0]
            finally:
                self._leave()
        if (
            threading.current_thread() in self._threads
        ):  # a callback must not wait for its own thread
            return start([call]).finish()[0]
        self.put(start, call, reply := _Reply())
        return reply.result()

    def put(self, start: Start, call: Call, reply: "_Reply | Future[Outputs]") -> None:
        """Waits while the queue is full; but not in a callback, whose thread must go on to empty it."""
        size = sum(array.nbytes for array in call.arrays)
        with self._lock:
            while self._is_full() and threading.current_thread() not in self._threads:
                self._room.wait()
            if self._closed:
                raise _closed()
            self._queue[call] = _Waiting(start, reply, size)
            self._bytes += size
            self._wake()

    def _is_full(self) -> bool:
        return len(self._queue) >= self._max_queue or self._bytes >= _MOST_QUEUED_BYTES

    def _leave(self) -> None:
        with self._lock:
            self._free += 1
            self._wake()

    def _wake(self) -> None:
        if not (self._queue and self._free):
            return
        if self._idle:
            self._work.notify()
        elif len(self._threads) < _MOST_THREADS:
            self._idle += 1
            self._threads.append(threading.Thread(target=self._serve, name="trtflow", daemon=True))
            self._threads[-1].start()

    def _serve(self) -> None:
        while self._serve_one():
            with self._lock:
                self._idle += 1

    def _serve_one(self) -> bool:
        with self._lock:
            while not (self._closed or (self._queue and self._free)):
                self._work.wait()
            if self._closed:
                return False
            self._idle -= 1
            self._free -= 1
            batch = self._take()
            self._wake()
        try:
            batch = {c: w for c, w in batch.items() if w.reply.set_running_or_notify_cancel()}
            ended = outcomes(next(iter(batch.values())).start, list(batch)) if batch else ()
        finally:
            self._leave()
        for waiting, outcome in zip(batch.values(), ended, strict=True):
            if isinstance(outcome, Exception):
                waiting.reply.set_exception(outcome)
            else:
                waiting.reply.set_result(outcome)
        return True

    def _take(self) -> dict[Call, _Waiting]:
        """The oldest call always goes. If not all can join it, those of like length do."""
        first, *others = itertools.islice(self._queue, _LOOK_AHEAD)
        if (fit := first.fit) and len(others) >= fit.family.most_rows:
            others.sort(
                key=lambda call: abs(call.fit.size.tokens - fit.size.tokens) if call.fit else 0
            )
        batch = {call: self._queue.pop(call) for call in company(first, others)}
        self._bytes -= sum(waiting.size for waiting in batch.values())
        self._room.notify_all()
        return batch

    def close(self) -> None:
        """Batches that run will finish; every call that waits ends with an error."""
        with self._lock:
            self._closed, ended = True, list(self._queue.values())
            self._queue.clear()
            self._bytes = 0
            self._work.notify_all()
            self._room.notify_all()
        for waiting in ended:
            if waiting.reply.set_running_or_notify_cancel():
                waiting.reply.set_exception(_closed())


def _closed() -> TrtflowError:
    return TrtflowError("this engine is closed.")
