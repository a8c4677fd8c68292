"""The content-addressed cache.

An entry is a folder that appears by one rename: a value, the files it points to, and their
checksums. A run gets hard links to those files, so pruning never takes one from under it.
"""

import hashlib
import io
import json
import os
import pickle
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock, Timeout

from trtflow.system import hashing
from trtflow.system.files import files_under, link

T = TypeVar("T")
LOOSE = "loose"
"""The subfolder for single files that others manage, and that count toward the limit."""
_VALUE, _CHECKSUMS = ".value", ".checksums"


class _Unstorable(Exception):
    """A value points to a file that ends with this run."""


class Cache:
    def __init__(self, folder: Path, max_bytes: float, *, enabled: bool = True) -> None:
        self.folder, self.max_bytes, self.enabled = folder, max_bytes, enabled

    def __enter__(self) -> Self:
        (self.folder / "scratch").mkdir(parents=True, exist_ok=True)
        self.scratch = self.folder / "scratch" / uuid.uuid4().hex
        # Held for the whole run: a scratch folder whose lock is free belongs to a dead one.
        self._alive = FileLock(self.scratch.with_suffix(".lock"), thread_local=False)
        self._alive.acquire()
        self.scratch.mkdir()
        return self

    def __exit__(self, *_: object) -> None:
        self._alive.release()
        for scratch in (self.folder / "scratch").glob("*/"):
            _remove_unless_locked(scratch, scratch.with_suffix(".lock"))
        if self.enabled:
            self.prune()
        else:
            with suppress(OSError):  # other runs may be using these
                (self.folder / "scratch").rmdir()
                self.folder.rmdir()

    def new_folder(self) -> Path:
        """An empty folder that lasts until the run ends."""
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def has(self, key: str) -> bool:
        return self.enabled and (self.folder / "entries" / key).exists()

    def get_or_make(
        self, key: str, make: Callable[[Path], T], given: Sequence[object] = ()
    ) -> tuple[T, bool]:
        """The value under `key`, and whether it was there. Of racing callers, one makes it.

        `make` gets an empty folder; the files that it leaves there are stored with the value.
        Where the value holds one of `given`, a later caller gets its own in that place.
        """
        if not self.enabled:
            return make(self.new_folder()), False
        entry = self.folder / "entries" / key
        entry.parent.mkdir(exist_ok=True)
        lock = FileLock(entry.with_suffix(".lock"))
        with lock.acquire(poll_interval=0.01):
            if not entry.exists():
                return self._make(entry, make, given), False
        # Checking its files takes long, so callers do that side by side.
        with suppress(OSError, ValueError):  # damaged, or pruned just now
            return self._read(entry, given), True
        with lock.acquire(poll_interval=0.01):
            with suppress(OSError, ValueError):
                return self._read(entry, given), True
            shutil.rmtree(entry, ignore_errors=True)
            return self._make(entry, make, given), False

    def _make(self, entry: Path, make: Callable[[Path], T], given: Sequence[object]) -> T:
        folder = self.new_folder()
        value = make(folder)
        with suppress(_Unstorable):
            self._write(entry, value, folder, given)
        return value

    def _read(self, entry: Path, given: Sequence[object]) -> Any:
        checksums = json.loads((entry / _CHECKSUMS).read_bytes())
        pickled = (entry / _VALUE).read_bytes()
        if hashlib.sha256(pickled).hexdigest() != checksums[_VALUE]:
            raise ValueError("damaged value")
        del checksums[_VALUE]
        folder = self.new_folder() if checksums else self.scratch
        for name in checksums:
            link(entry / name, folder / name)
        if _checksums(folder, checksums) != checksums:
            raise ValueError("damaged file")
        os.utime(entry)

        class Reader(pickle.Unpickler):
            def persistent_load(self, name: str | int) -> object:
                return given[name] if isinstance(name, int) else folder / name

        return Reader(io.BytesIO(pickled)).load()

    def _write(self, entry: Path, value: object, folder: Path, given: Sequence[object]) -> None:
        scratch = self.scratch

        class Writer(pickle.Pickler):
            def persistent_id(self, item: object) -> str | int | None:
                is_path = isinstance(item, Path)
                for index, each in enumerate(given):
                    if item is each or (is_path and isinstance(each, Path) and item == each):
                        return index
                if isinstance(item, Path) and item.is_relative_to(folder):
                    return os.path.relpath(item, folder)
                if isinstance(item, Path) and item.is_relative_to(scratch):
                    raise _Unstorable
                return None

        staged = self.new_folder()
        with (staged / _VALUE).open("wb") as file:
            Writer(file, pickle.HIGHEST_PROTOCOL).dump(value)
        names = [path.relative_to(folder).as_posix() for path in files_under(folder)]
        for name in names:
            link(folder / name, staged / name)
        checksums = _checksums(staged, [_VALUE]) | _checksums(folder, names)
        (staged / _CHECKSUMS).write_text(json.dumps(checksums), encoding="utf-8")
        staged.chmod(entry.parent.stat().st_mode)
        staged.rename(entry)

    def prune(self) -> None:
        """Drop the least recently used entries until the cache fits its limit."""
        entries = []
        for entry in (self.folder / "entries").glob("*/"):
            with suppress(FileNotFoundError):  # another run pruned it first
                size = sum(file.stat().st_size for file in files_under(entry))
                entries.append((entry.stat().st_mtime_ns, size, entry))
        for file in (self.folder / LOOSE).glob("[!.]*"):
            with suppress(FileNotFoundError):
                entries.append((file.stat().st_mtime_ns, file.stat().st_size, file))
        total = sum(size for _, size, _ in entries)
        for _, size, entry in sorted(entries):
            if total > self.max_bytes and _remove_unless_locked(entry, entry.with_suffix(".lock")):
                total -= size


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    return dict(zip(names, hashing.of_each(folder / name for name in names), strict=True))


def _remove_unless_locked(folder: Path, lock: Path) -> bool:
    try:
        with FileLock(lock, blocking=False):
            if folder.is_file():
                folder.unlink()
            shutil.rmtree(folder, ignore_errors=True)
    except Timeout:
        return False
    with suppress(OSError):
        lock.unlink()
    return True
