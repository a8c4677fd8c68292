"""Sharing an engine between callers: a few batches run at once, and other calls wait in a queue.

A call that finds a free lane runs at once, in its own thread. No call waits for company: a batch
is whatever has gathered by the time that a lane comes free.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from trtflow.runtime.calls import Call, Start, company, outcomes
from trtflow.runtime.padding import Outputs
from trtflow.system.errors import TrtflowError
from trtflow.system.forking import forget_after_fork

Check = Callable[[Any], tuple[Start, Call] | None]
"""From inputs to a call; None if it is not for these lanes."""
_MOST_QUEUED_BYTES = 2**29
_MOST_THREADS = 16  # more than the lanes, since a thread also runs its futures' callbacks
_LOOK_AHEAD = 512


class _Reply:
    """What a blocked caller waits on. It is far cheaper than a Future."""

    __slots__ = ("done", "outcome")
    done: threading.Lock
    outcome: Outputs | Exception | None

    def set_running_or_notify_cancel(self) -> bool:
        return True

    def set_result(self, outcome: Outputs | Exception | None) -> None:
        self.outcome = outcome
        self.done.release()

    set_exception = set_result


class _Waiting(NamedTuple):
    start: Start
    """Held here and not by the lanes, so that an engine that nobody uses can be collected."""
    reply: "_Reply | Future[Outputs]"
    size: int


class Lanes:
    def __init__(self, count: int, max_queue: int) -> None:
        self._count, self._max_queue, self._closed = count, max_queue, False
        self._begin()
        _all.add(self)

    def _begin(self) -> None:
        """Again in a forked child, which has none of its parent's threads."""
        self._free = self._count
        self._lock = threading.Lock()
        self._work, self._room = threading.Condition(self._lock), threading.Condition(self._lock)
        self._arrivals: deque[tuple[Check, Any, _Reply]] = deque()  # blocked, and not yet checked
        self._queue: dict[Call, _Waiting] = {}
        self._threads: dict[int | None, threading.Thread] = {}
        self._bytes = self._idle = 0

    def would_queue(self, inputs: Any) -> bool:
        """Whether the lanes are busy, and these inputs are NumPy's."""
        if self._free and not self._arrivals:
            return False
        for array in inputs.values() if type(inputs) is dict else (inputs,):  # noqa: SIM110
            if type(array) is not np.ndarray:
                return False
        return True

    def run(self, start: Start, call: Call) -> Outputs:
        """Ctrl-C can strike at any function call, so none stands between a lane and its `try`."""
        has_lane = False
        try:
            with self._lock:
                if has_lane := self._free > 0 and not (self._queue or self._arrivals):
                    self._free -= 1
            if has_lane:
                return start([call], True).finish()[0]
        finally:
            if has_lane:
                with self._lock:
                    self._free += 1
                    self._wake()
        outputs = self.wait(lambda _: (start, call), None)
        return start([call], True).finish()[0] if outputs is None else outputs

    def wait(self, check: Check, inputs: Any) -> Outputs | None:
        """Leave a call to a lane, with its checks. None means that the caller must run it.

        A thread that has just woken runs Python several times slower than one that is at work. With
        many callers, the little that each does here is what limits the rate.
        """
        if threading.get_ident() in self._threads:  # a callback must not wait for its own thread
            return None
        reply = _Reply()
        done = reply.done = threading.Lock()
        done.acquire()
        self._arrivals.append((check, inputs, reply))
        if self._closed:
            self._end_waiting()
        elif self._free:  # a lane that comes free after this test will see the call
            with self._lock:
                self._wake()
        done.acquire()
        if isinstance(reply.outcome, Exception):
            raise reply.outcome
        return reply.outcome

    def put(self, start: Start, call: Call, future: "Future[Outputs]") -> None:
        """Waits while the queue is full; but not in a callback, whose thread must go on to empty it."""
        size = sum(array.nbytes for array in call.arrays)
        with self._lock:
            while self._is_full() and threading.get_ident() not in self._threads:
                self._room.wait()
            if self._closed:
                raise _closed()
            self._queue[call] = _Waiting(start, future, size)
            self._bytes += size
            self._wake()

    def _is_full(self) -> bool:
        return len(self._queue) >= self._max_queue or self._bytes >= _MOST_QUEUED_BYTES

    def _has_work(self) -> bool:
        return bool(self._free and (self._queue or self._arrivals))

    def _leave(self) -> None:
        with self._lock:
            self._free += 1
            self._wake()

    def _wake(self) -> None:
        if self._closed or not self._has_work():
            return
        if self._idle:
            self._work.notify()
        elif len(self._threads) < _MOST_THREADS:
            thread = threading.Thread(target=self._serve, name="trtflow", daemon=True)
            thread.start()
            self._threads[thread.ident] = thread
            self._idle += 1

    def _serve(self) -> None:
        while True:
            with self._lock:
                while not (self._closed or self._has_work()):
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

    def _run_batches(self) -> list[tuple[_Waiting, Outputs | Exception]]:
        """Until nothing waits, or a batch has futures. Gives those, with their outcomes."""
        while True:
            arrived = self._check_arrivals()
            with self._lock:
                self._queue |= arrived
                if self._closed or not self._queue:
                    break
                batch = self._take()
                self._wake()
            batch = {c: w for c, w in batch.items() if w.reply.set_running_or_notify_cancel()}
            ended = outcomes(next(iter(batch.values())).start, list(batch)) if batch else ()
            replies = list(zip(batch.values(), ended, strict=True))
            _deliver(each for each in replies if type(each[0].reply) is _Reply)
            if futures := [each for each in replies if type(each[0].reply) is not _Reply]:
                return futures
        if self._closed:
            self._end_waiting()
        return []

    def _check_arrivals(self) -> dict[Call, _Waiting]:
        """They hold no copy of their inputs, so they take no room in the queue."""
        arrived = {}
        with suppress(IndexError):
            while True:
                check, inputs, reply = self._arrivals.popleft()
                try:
                    if checked := check(inputs):
                        arrived[checked[1]] = _Waiting(checked[0], reply, 0)
                    else:
                        reply.set_result(None)
                except Exception as error:
                    reply.set_exception(error)
        return arrived

    def _take(self) -> dict[Call, _Waiting]:
        """The oldest call always goes. If not all can join it, those of like length do."""
        first = next(iter(self._queue))
        others = list(itertools.islice(self._queue, 1, _LOOK_AHEAD if first.merges else 1))
        if (fit := first.fit) and len(others) >= fit.family.most_rows:
            tokens = fit.size.tokens
            others.sort(key=lambda call: abs(call.fit.size.tokens - tokens) if call.fit else 0)
        batch = {call: self._queue.pop(call) for call in company(first, others)}
        self._bytes -= sum(waiting.size for waiting in batch.values())
        self._room.notify_all()
        return batch

    def close(self) -> None:
        """Ends every waiting call with an error, and waits for the batches of its own threads."""
        self._end_waiting()
        if threading.get_ident() not in self._threads:
            for thread in list(self._threads.values()):
                thread.join()  # if Python ended first, a thread in native code would abort it

    def _end_waiting(self) -> None:
        with self._lock:
            self._closed, ended = True, list(self._queue.values())
            self._queue.clear()
            self._bytes = 0
            self._work.notify_all()
            self._room.notify_all()
        with suppress(IndexError):
            while True:
                self._arrivals.popleft()[2].set_exception(_closed())
        _deliver((each, _closed()) for each in ended if each.reply.set_running_or_notify_cancel())


def _begin_all() -> None:
    for lanes in _all:
        lanes._begin()


_all: weakref.WeakSet[Lanes] = weakref.WeakSet()
forget_after_fork(_begin_all)


def _deliver(replies: Iterable[tuple[_Waiting, Outputs | Exception]]) -> None:
    for waiting, outcome in replies:
        if isinstance(outcome, Exception):
            waiting.reply.set_exception(outcome)
        else:
            waiting.reply.set_result(outcome)


def _closed() -> TrtflowError:
    return TrtflowError("this engine is closed.")
