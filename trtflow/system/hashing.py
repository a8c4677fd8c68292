"""The SHA-256 of files. A large one is hashed once, by whichever thread or worker needs it first."""

import hashlib
import io
import threading
from collections.abc import Iterable, Mapping
from concurrent import futures  # a loader may import this too late for a pool, as Python exits
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trtflow.system.forking import forget_after_fork

_FEWEST_BYTES = 2**23  # a smaller file can be rewritten within one tick of the clock
_CHUNK_BYTES = 2**18
_BACKGROUND_CHUNK_BYTES = 2**24  # between two, a thread may wait 5 ms for Python's lock
_MOST_KNOWN = 256
_READERS = 8


class Version(NamedTuple):
    """A file as it is at one moment."""

    path: str
    inode: int
    size: int
    modified: int
    changed: int
    """Its ctime."""


known: dict[Version, str] = {}
"""Each call to a worker, and each reply, carries these."""
_hashing: dict[Version, threading.Lock] = {}
forget_after_fork(_hashing.clear)  # the threads that hold them are not in the child


def version_of(path: Path) -> Version:
    stat = path.stat()
    return Version(
        str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    )


def sha256(path: Path, chunk_bytes: int = _CHUNK_BYTES) -> str:
    if path.stat().st_size <= _FEWEST_BYTES:
        return _of_file(path, chunk_bytes)
    version = version_of(path)
    with _hashing.setdefault(version, threading.Lock()):
        try:
            found = known.get(version) or _of_file(path, chunk_bytes)
            learn({version: found})
        finally:
            _hashing.pop(version, None)
    return found


def _of_file(path: Path, chunk_bytes: int) -> str:
    hasher, chunk = hashlib.sha256(), memoryview(bytearray(chunk_bytes))
    with path.open("rb") as file:
        while count := file.readinto(chunk):
            hasher.update(chunk[:count])
    return hasher.hexdigest()


def of_each(paths: Iterable[Path]) -> list[str]:
    """The large ones side by side."""
    paths = list(paths)
    large = [path for path in paths if path.stat().st_size > _FEWEST_BYTES]
    with futures.ThreadPoolExecutor() as pool:
        found = dict(zip(large, pool.map(sha256, large), strict=True))
    return [found.get(path) or sha256(path) for path in paths]


def start(path: Path) -> None:
    """Hash it in the background, if it is a large file. A fault is left for whoever needs it."""

    def work() -> None:
        with suppress(OSError, ValueError):
            if path.stat().st_size > _FEWEST_BYTES:
                sha256(path, _BACKGROUND_CHUNK_BYTES)

    threading.Thread(target=work, daemon=True).start()


def read(path: Path) -> tuple[bytes, str | None]:
    """Its content, and its hash if that is known."""
    version = version_of(path)
    if version in known:
        content = _read_in_parts(path, version.size)
        if version_of(path) == version:
            return content, known.get(version)
    return path.read_bytes(), None


def _read_in_parts(path: Path, size: int) -> bytes:
    """Most of the time goes to the first touch of new memory, which threads share out."""

    def read_part(start: int) -> None:
        with path.open("rb") as file, content.getbuffer() as whole:
            file.seek(start)
            file.readinto(whole[start : start + part])

    content = io.BytesIO(bytes(size))  # it gives its buffer out again, with no copy
    part = size // _READERS + 1
    with futures.ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(read_part, range(0, size, part)))
    return content.getvalue()


def write(path: Path, content: memoryview) -> None:
    """It is hashed as it is written."""
    with futures.ThreadPoolExecutor(1) as pool:
        hasher = pool.submit(hashlib.sha256, content)
        path.write_bytes(content)
    learn({version_of(path): hasher.result().hexdigest()})


def learn(more: Mapping[Version, str]) -> None:
    known.update({version: each for version, each in more.items() if version.size > _FEWEST_BYTES})
    for oldest in list(known)[:-_MOST_KNOWN]:
        known.pop(oldest, None)
