"""Writing files whole or not at all, and noticing when they change."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtflow.system import hashing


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
    before = hashing.version_of(source)
    with atomic(target) as partial:
        shutil.copyfile(source, partial)
    if hashing.version_of(source) == before:
        _pass_hash_on(before, target)
    return target


def link(source: Path, target: Path) -> None:
    """Give a file that nobody will change a second name, copying where links are not possible."""
    target.parent.mkdir(parents=True, exist_ok=True)
    before = hashing.version_of(source)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
    but_for_the_link = hashing.version_of(source)._replace(changed=before.changed)
    if but_for_the_link == before:
        _pass_hash_on(before, source, target)


def symlink(source: Path, target: Path) -> None:
    """Unlike `link`, it leaves the file's times as they are, and copies nothing to another disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.symlink_to(source.absolute())
    except OSError:
        shutil.copyfile(source, target)


def _pass_hash_on(version: hashing.Version, *paths: Path) -> None:
    if sha256 := hashing.known.get(version):
        hashing.learn({hashing.version_of(path): sha256 for path in paths})


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


class Watched:
    """A file as it was when this was made."""

    def __init__(self, path: Path) -> None:
        self._path, self._stat = path, path.stat()
        self._sha256 = hashing.sha256(path)

    def has_changed(self) -> bool:
        try:
            now, then = self._path.stat(), self._stat
        except FileNotFoundError:
            return True
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            return True
        if now.st_ctime_ns == then.st_ctime_ns:
            return False
        # A copy that keeps the old date changes only this time, also if the file is then put back.
        # So do a link to the file, and new permissions.
        has_links = max(now.st_nlink, then.st_nlink) > 1
        is_explained = has_links or _permissions(now) != _permissions(then)
        if not is_explained or hashing.sha256(self._path) != self._sha256:
            return True
        self._stat = now
        return False


def _permissions(stat: os.stat_result) -> tuple[int, int, int]:
    return stat.st_mode, stat.st_uid, stat.st_gid
