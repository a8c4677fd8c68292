"""Sharing an engine between callers: a few batches run at once, and other calls wait in a queue.

A call that finds a free lane runs at once, in its own thread. No call waits for company: a batch
is whatever has gathered by the time that a lane comes free.
"""

import itertools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple

from trtflow.runtime.calls import Call, Start, company, outcomes
from trtflow.runtime.padding import Outputs
from trtflow.system.errors import TrtflowError

_MOST_QUEUED_BYTES = 2**29
_MOST_THREADS = 16  # more than the lanes, since a thread also runs its futures' callbacks
_LOOK_AHEAD = 512
_CHAINS = 1


class _Reply:
    """What a blocked caller waits on.

    A batch's callers wake one another in turn. Woken all at once, they would only fall asleep again
    on Python's lock, and waking from that costs each of them as much once more.
    """

    __slots__ = ("_done", "_has_left", "others", "outcome")

    def __init__(self) -> None:
        self._done, self._has_left = threading.Lock(), False
        self._done.acquire()
        self.outcome: Outputs | Exception = {}
        self.others: list[_Reply] = []

    def set_running_or_notify_cancel(self) -> bool:
        return True

    def wake_next(self) -> None:
        while self.others:
            (other := self.others.pop())._done.release()
            if not other._has_left:  # as after Ctrl-C
                return

    def result(self) -> Outputs:
        try:
            self._done.acquire()
        finally:
            self._has_left = True
            self.wake_next()
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class _Waiting(NamedTuple):
    start: Start
    """Held here and not by the lanes, so that an engine that nobody uses can be collected."""
    reply: "_Reply | Future[Outputs]"
    size: int


class Lanes:
    def __init__(self, count: int, max_queue: int) -> None:
        self._count, self._free, self._max_queue = count, count, max_queue
        self._lock = threading.Lock()
        self._work, self._room = threading.Condition(self._lock), threading.Condition(self._lock)
        self._queue: dict[Call, _Waiting] = {}
        self._threads: list[threading.Thread] = []
        self._bytes = self._idle = 0
        self._closed = False

    def run(self, start: Start, keep: Callable[[Call, bool], None], call: Call) -> Outputs:
        with self._lock:
            is_alone = self._free == self._count
            if is_first := self._free > 0 and not self._queue:
                self._free -= 1
        if is_first:
            try:
                return start([call], is_alone).finish()[0]
            finally:
                self._leave()
        if (
            threading.current_thread() in self._threads
        ):  # a callback must not wait for its own thread
            return start([call], False).finish()[0]
        keep(call, False)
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
        while True:
            with self._lock:
                while not (self._closed or (self._queue and self._free)):
                    self._work.wait()
                if self._closed:
                    return
                self._idle -= 1
                self._free -= 1
            try:
                futures = self._run_batches()
            finally:
                self._leave()
            _deliver(futures)  # outside the lane, since callbacks may take long
            del futures
            with self._lock:
                self._idle += 1

    def _run_batches(self) -> "list[tuple[_Waiting, Outputs | Exception]]":
        """Until the queue is empty, or a batch has futures. Gives those, with their outcomes."""
        while True:
            with self._lock:
                if not self._queue:
                    return []
                batch = self._take()
                self._wake()
            batch = {c: w for c, w in batch.items() if w.reply.set_running_or_notify_cancel()}
            ended = outcomes(next(iter(batch.values())).start, list(batch)) if batch else ()
            replies = list(zip(batch.values(), ended, strict=True))
            if any(type(waiting.reply) is not _Reply for waiting in batch.values()):
                return replies
            _deliver(replies)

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
        _deliver((each, _closed()) for each in ended if each.reply.set_running_or_notify_cancel())


def _deliver(replies: Iterable[tuple[_Waiting, Outputs | Exception]]) -> None:
    blocked: list[_Reply] = []
    futures = []
    for (_, reply, _), outcome in replies:
        if isinstance(reply, _Reply):
            reply.outcome = outcome
            blocked.insert(0, reply)
        else:
            futures.append((reply, outcome))
    for reply in blocked:
        reply.others = blocked
    for reply in blocked[:_CHAINS]:
        reply.wake_next()
    for future, outcome in futures:
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _closed() -> TrtflowError:
    return TrtflowError("this engine is closed.")
