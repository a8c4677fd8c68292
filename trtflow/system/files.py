"""Writing files whole or not at all, and hashing them."""

import functools
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write; it becomes `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def copy(source: Path, target: Path) -> Path:
    with atomic(target) as partial:
        shutil.copyfile(source, partial)
    return target


def link(source: Path, target: Path) -> None:
    """Give a file that nobody will change a second name, copying where links are not possible."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def sha256(path: Path) -> str:
    stat = path.stat()
    # A small file can be rewritten within one tick of the clock, so only large ones are remembered.
    hasher = _sha256 if stat.st_size > 2**23 else _sha256.__wrapped__
    return hasher(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@functools.lru_cache(maxsize=256)
def _sha256(path: Path, _version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Watched:
    """A file as it was when this was made."""

    def __init__(self, path: Path) -> None:
        self._path, self._stat = path, path.stat()
        self._sha256 = sha256(path)

    def has_changed(self) -> bool:
        try:
            now, then = self._path.stat(), self._stat
        except FileNotFoundError:
            return True
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            return True
        # A copy that keeps the old date changes only this time, but so does a new link to the file.
        if now.st_ctime_ns != then.st_ctime_ns and sha256(self._path) != self._sha256:
            return True
        self._stat = now
        return False
