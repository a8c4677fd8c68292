"""Calling functions in a child process, so that a native crash or a slow import stays there."""

import gc
import importlib
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from trtflow.system import hashing, secrets
from trtflow.system.errors import (
    OutOfResources,
    TransientError,
    TrtflowError,
    describe,
    lacks_memory,
)

_START = "import sys; sys.path[:] = sys.argv[1:]; from trtflow.system.worker import serve; serve()"
_replies: IO[bytes] | None = None
_replying = threading.Lock()
on_orphaned: list[Callable[[], None]] = []
"""What a worker does before it exits, when its parent closes it or dies."""


class Crashed(TransientError):
    """The worker died."""


class Stopped(Crashed, OutOfResources):
    """It was killed, or ran out of time or of memory."""


class Worker:
    """Runs `module.function` targets one at a time, in its parent's working folder. It never outlives its parent."""

    def __init__(self, **variables: str) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *(os.path.realpath(path) for path in sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=os.environ | variables,
            start_new_session=True,  # Ctrl-C is for the parent, which decides what stops
        )
        self._messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._unanswered, self.killed = 0, False
        assert self._process.stdout
        threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True).start()

    def _listen(self, stream: IO[bytes]) -> None:
        with stream, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._messages.put(pickle.load(stream))
        self._messages.put(("crashed", None))

    def send(self, target: str, *arguments: object) -> None:
        """Start a call and don't wait for it; what it returns or raises is dropped."""
        assert self._process.stdin
        self._unanswered += 1
        folder = None
        with suppress(OSError):  # it may have been deleted
            folder = Path.cwd()
        with suppress(OSError):  # a dead worker is reported by the next `call`
            request = (target, arguments, secrets.vault, hashing.known.copy(), folder)
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()

    def call(self, target: str, *arguments: object, **waiting: Any) -> Any:
        self.send(target, *arguments)
        return self.wait(**waiting)

    def wait(
        self,
        progress: Callable[[str], None] = lambda text: None,
        timeout: float | None = None,
        meanwhile: Iterator[None] | None = None,
    ) -> Any:
        """For the last call that was sent. `meanwhile` takes a step whenever there is no news."""
        deadline = time.monotonic() + timeout if timeout else None
        while self._unanswered:
            kind, value = self._next_message(deadline, meanwhile or iter(()))
            if kind == "progress":
                progress(value)
            elif kind == "hashed":
                hashing.learn(value)
            elif kind in ("late", "crashed"):
                raise self._post_mortem(timeout if kind == "late" else None)
            else:
                self._unanswered -= 1
        if kind == "raised":
            raise value
        return value

    def _next_message(self, deadline: float | None, meanwhile: Iterator[None]) -> tuple[str, Any]:
        def time_left() -> float | None:
            return None if deadline is None else max(deadline - time.monotonic(), 0)

        while self._messages.empty() and time_left() != 0 and next(meanwhile, "done") != "done":
            pass
        try:
            return self._messages.get(timeout=time_left())
        except queue.Empty:
            return "late", None

    def _post_mortem(self, timeout: float | None) -> Crashed:
        if timeout:
            self._process.kill()
        code = self._process.wait()
        cause = f"crashed ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})"
        if timeout:
            cause = f"did not finish in {timeout:g} s"
        tail = "".join(f"\n  {line[:300]}" for line in self.output().splitlines()[-6:])
        return (Stopped if code == -9 or lacks_memory(tail) else Crashed)(f"{cause}.{tail}")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def output(self) -> str:
        """What the worker has printed, native code included."""
        if self._output.closed:
            return ""
        self._output.seek(0)
        return secrets.scrub(self._output.read().decode(errors="replace"))

    def clear_output(self) -> None:
        self._output.seek(0)
        self._output.truncate()

    def close(self) -> None:
        assert self._process.stdin
        # Said outright, since a forked child may still hold the pipe open.
        with suppress(OSError, ValueError), self._process.stdin as requests:
            pickle.dump(None, requests)
        self._process.wait()
        self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def kill(self) -> None:
        self.killed = True
        self._process.kill()

    def stop(self) -> None:
        self.kill()
        self.close()

    def memory(self) -> int:
        import psutil

        with suppress(psutil.Error):
            return int(psutil.Process(self._process.pid).memory_info().rss)
        return 0


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_up_own_process() -> None:
    """For the command line and workers, where no program of the user's has its own wishes."""
    gc.set_threshold(100_000)  # imports and graphs make many objects, and hardly any garbage
    # As NumPy is imported, each of its threads would spin for a while.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


def report(text: str) -> None:
    """From inside a worker: tell the caller how far the work is."""
    _reply("progress", text)


def _reply(kind: str, value: object) -> None:
    if _replies:
        with _replying, suppress(BrokenPipeError):
            _replies.write(pickle.dumps((kind, value)))
            _replies.flush()


def serve() -> None:
    global _replies
    set_up_own_process()
    _replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_watch_parent, args=[requests], daemon=True).start()
    while True:
        target, arguments, vault, hashes, folder = requests.get()
        with suppress(OSError):
            os.chdir(folder or ".")
        secrets.vault.update(vault)
        hashing.learn(hashes)
        module, _, name = target.rpartition(".")
        try:
            value = getattr(importlib.import_module(module), name)(*arguments)
            _reply("hashed", hashing.known.copy())
            _reply("returned", value)
        except Exception as error:
            _reply("raised", _kind_of(error)(secrets.scrub(describe(error))))


def _kind_of(error: Exception) -> type[TrtflowError]:
    """The caller needs to know only whether the work itself is at fault."""
    if isinstance(error, OutOfResources | MemoryError | OSError):
        return OutOfResources
    return TransientError if isinstance(error, TransientError) else TrtflowError


def _watch_parent(requests: "queue.SimpleQueue[Any]") -> None:
    try:
        while request := pickle.load(sys.stdin.buffer):
            requests.put(request)
    finally:
        try:
            for action in on_orphaned:
                action()
        finally:
            os._exit(0)


def remove_if_orphaned(folder: Path) -> None:
    """From inside a worker: clear up after a parent that is killed."""
    on_orphaned.append(lambda: shutil.rmtree(folder, ignore_errors=True))
