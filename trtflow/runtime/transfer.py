"""Getting arrays to the GPU with as little work on the host as there can be."""

import queue
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from trtflow.runtime import cuda
from trtflow.runtime.leases import kept_address
from trtflow.system.worker import cores

ALONE_FROM = 2**18  # below 256 KiB, inputs travel together
PARALLEL_FROM = 2**22  # below 4 MiB, waking threads costs more than they save
_PIECE, _THREADS, _HEATS = 5 * 2**19, (4, 8), 7

Job = tuple[Callable[[], None], "queue.SimpleQueue[BaseException | None]"]
_jobs: "queue.SimpleQueue[Job]" = queue.SimpleQueue()
_helpers: list[threading.Thread] = []
_lock = threading.Lock()


def _help() -> None:
    while True:
        work, done = _jobs.get()
        try:
            work()
            done.put(None)
        except BaseException as error:
            done.put(error)
        del work  # or it would keep the caller's array alive


def upload(
    device: cuda.Device,
    stream: cuda.Stream,
    target: int,
    staging: np.ndarray,
    source: np.ndarray,
    borrow: bool,
) -> None:
    """With `borrow`, the source may be read until the stream has got this far."""
    address = source.__array_interface__["data"][0]
    direct = borrow and source.flags.c_contiguous
    if direct and (source.nbytes < PARALLEL_FROM or cuda.is_pinned(address)):
        stream.upload(target, address, source.nbytes)  # the driver's own staging is quicker there
    elif source.nbytes < PARALLEL_FROM:
        staging[...] = source
        stream.upload(target, staging.ctypes.data, source.nbytes)
    else:
        race = _races[source.nbytes.bit_length(), direct]
        threads, started = race.next(_THREADS + (0,) * direct), time.perf_counter()
        if threads:
            _upload_in_pieces(device, stream, target, staging, source, threads)
        else:
            stream.upload(target, address, source.nbytes)
        race.note(threads, (time.perf_counter() - started) / source.nbytes)


def upload_rows(
    device: cuda.Device,
    stream: cuda.Stream,
    target: int,
    staging: np.ndarray,
    sources: Sequence[np.ndarray],
    borrow: bool,
) -> int:
    """As `upload`, for several arrays one after another. Gives the bytes that they fill."""
    row, rows = staging.strides[0], 0
    addresses = [kept_address(source) for source in sources]
    if len(sources) > 1 and not any(addresses):
        rows = sum(map(len, sources))
        np.concatenate(sources, out=staging[:rows])
        stream.upload(target, staging.ctypes.data, rows * row)
        return rows * row
    for source, address in zip(sources, addresses, strict=True):
        if address:
            stream.upload(target + rows * row, address, source.nbytes)
        else:
            part = staging[rows : rows + len(source)]
            upload(device, stream, target + rows * row, part, source, borrow)
        rows += len(source)
    return rows * row


class _Race:
    """How many threads copy fastest differs between machines, so the first calls try each way."""

    def __init__(self) -> None:
        self._times: defaultdict[int, list[float]] = defaultdict(list)
        self._winner: int | None = None

    def next(self, ways: tuple[int, ...]) -> int:
        if self._winner is None:
            way = min(ways, key=lambda way: len(self._times[way]))
            if len(self._times[way]) < _HEATS:
                return way
            self._winner = min(ways, key=lambda way: statistics.median(self._times[way]))
        return self._winner

    def note(self, way: int, seconds: float) -> None:
        if self._winner is None:
            self._times[way].append(seconds)


_races: defaultdict[tuple[int, bool], _Race] = defaultdict(_Race)


def _upload_in_pieces(
    device: cuda.Device,
    stream: cuda.Stream,
    target: int,
    staging: np.ndarray,
    source: np.ndarray,
    threads: int,
) -> None:
    """Several threads copy into pinned memory, and each piece goes on while the next is copied."""
    if source.flags.c_contiguous:
        source, staging = source.reshape(-1), staging.reshape(-1)
    row, address = staging.strides[0], staging.ctypes.data
    pieces = threads * -(-staging.nbytes // (_PIECE * threads))  # as many for each thread
    step = -(-len(source) // pieces)
    starts = list(range(0, len(source), step))[::-1]

    def work() -> None:
        with device:
            while True:
                try:
                    start = starts.pop()
                except IndexError:
                    return
                piece = staging[start : start + step]
                piece[...] = source[start : start + step]
                stream.upload(target + start * row, address + start * row, piece.nbytes)

    wanted = min(len(starts), cores(), threads) - 1
    with _lock:
        while len(_helpers) < wanted:
            _helpers.append(threading.Thread(target=_help, name="trtflow-copy", daemon=True))
            _helpers[-1].start()
    done: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    for _ in range(wanted):
        _jobs.put((work, done))
    try:
        work()
    finally:
        errors = [done.get() for _ in range(wanted)]
    for error in filter(None, errors):
        raise error
