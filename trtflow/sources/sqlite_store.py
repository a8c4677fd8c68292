"""An MLflow store in one SQLite file: its URI, and keeping it usable after a kill or a move."""

import os
import re
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlparse

from trtflow.system import files, worker
from trtflow.system.errors import TrtflowError

FILE, ARTIFACTS = "mlflow.db", "mlartifacts"
BESIDE = "trtflow.artifacts_beside_store"
"""The tag of an experiment whose artifact location trtflow chose."""
_SCHEME = "sqlite:///"
_FILLED_AT_CREATION = ("alembic_version", "workspaces")
# Where MLflow keeps an absolute URI under an experiment's artifact location.
_LOCATIONS = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_copies: list[tempfile.TemporaryDirectory[str]] = []  # removed when the process ends


def uri_of(file: Path) -> str:
    """Only what SQLAlchemy would read as a part of a URL is escaped."""
    path = re.sub(r"%(?=[0-9a-fA-F]{2})", "%25", file.expanduser().absolute().as_posix())
    return _SCHEME + path.replace("?", "%3F")


def _split(uri: str) -> tuple[str, str]:
    """The path as it is written, and the query."""
    query = re.search(r"\?[^/]*$", uri)
    return uri[len(_SCHEME) : query.start() if query else None], query[0] if query else ""


def file_of(uri: str) -> Path | None:
    return Path(unquote(_split(uri)[0])) if uri.startswith(_SCHEME) else None


def absolute(uri: str) -> str:
    """A folder whose name has an escape such as %20 may be written as it is named."""
    text, query = _split(uri)
    decoded, literal = Path(unquote(text)).expanduser(), Path(text).expanduser()
    is_literal = any(
        named.exists() and not read.exists()
        for named, read in zip(literal.parents, decoded.parents, strict=False)
    )
    return uri_of(literal if is_literal else decoded) + query


def for_sqlalchemy(file: Path, uri: str = _SCHEME) -> str:
    """The file with the query of `uri`. SQLAlchemy 2.1 decodes a path, and 2.0 does not."""
    from sqlalchemy.engine import URL, make_url

    url = URL.create("sqlite", database=file.as_posix()).render_as_string()
    if make_url(url).database != file.as_posix():
        raise TrtflowError(f'SQLAlchemy reads "?" in {file} as a query. Upgrade it to 2.1.')
    return url + _split(uri)[1]


def _connect(file: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(file, timeout=30))


def _tables(database: sqlite3.Connection) -> list[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
    return [name for (name,) in database.execute(query)]


def is_made(file: Path) -> bool:
    """MLflow adds its default experiment last, so a store that it did not finish has no records."""
    if not file.exists():
        return False
    try:
        with _connect(file) as database:
            names = [name for name in _tables(database) if name not in _FILLED_AT_CREATION]
            quoted = ('"' + name.replace('"', '""') + '"' for name in names)
            return any(database.execute(f"SELECT 1 FROM {n} LIMIT 1").fetchone() for n in quoted)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname not in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            raise
        if file.name == FILE and not file.with_name(ARTIFACTS).exists():
            return False
        raise TrtflowError(
            f"{file} is damaged: {error}. Restore it from a backup, or move it away and upload the"
            " runs again."
        ) from None


def create(file: Path, initialize: Callable[[str], object]) -> None:
    """The file appears whole or not at all. `initialize` opens a URI with MLflow."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        worker.remove_if_orphaned(Path(folder))
        made = Path(folder) / FILE
        initialize(for_sqlalchemy(made))
        with files.atomic(file) as partial, partial.open("wb") as target:
            target.write(made.read_bytes())
            target.flush()
            os.fsync(target.fileno())
            if file.exists():
                file.replace(file.with_name(f"{file.name}.unfinished-{int(time.time())}"))
            file.with_name(f"{file.name}-journal").unlink(missing_ok=True)


def follow_move(file: Path, *, read_only: bool) -> Path:
    """Point the store to the artifacts beside it, if both were moved or copied. Returns the file
    to open: with `read_only`, a temporary copy if the store can't be written."""
    try:
        with _connect(file) as database, database:
            _relocate(database, file.with_name(ARTIFACTS))
        return file
    except sqlite3.OperationalError as error:
        is_locked_out = error.sqlite_errorname.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN"))
        if not (read_only and is_locked_out):
            raise
    _copies.append(folder := tempfile.TemporaryDirectory())
    copy = files.copy(file, Path(folder.name) / FILE)
    with _connect(copy) as database, database:
        _relocate(database, file.with_name(ARTIFACTS))
    return copy


def _relocate(database: sqlite3.Connection, here: Path) -> None:
    """Artifacts that the user keeps elsewhere are not here, and so stay where they are."""
    from urllib.request import url2pathname  # slow to import

    new, tables = here.as_uri(), _tables(database)
    if "experiments" not in tables:
        return
    query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
    for (old,) in database.execute(query, [f"file:%/{ARTIFACTS}"]).fetchall():
        there = Path(url2pathname(urlparse(old).path))
        if there.resolve() == here.resolve():
            continue
        moves = {}
        for table, column in (each for each in _LOCATIONS if each[0] in tables):
            rows = database.execute(f"SELECT rowid, {column} FROM {table}").fetchall()
            moves[table, column] = [
                (new + uri[len(old) :], row)
                for row, uri in rows
                if (uri or "").startswith(f"{old}/") and _has(here, uri[len(old) :])
            ]
        tagged = (
            "SELECT 1 FROM experiments JOIN experiment_tags USING (experiment_id)"
            " WHERE key = ? AND artifact_location = ?"
        )
        if not (any(moves.values()) or database.execute(tagged, [BESIDE, old]).fetchone()):
            continue
        # A run that was cut short has no files yet, and `upload` must not put them in the old place.
        unfinished = "SELECT rowid, artifact_uri FROM runs WHERE status != 'FINISHED'"
        moves["runs", "artifact_uri"] += [
            (new + uri[len(old) :], row)
            for row, uri in database.execute(unfinished).fetchall()
            if (uri or "").startswith(f"{old}/") and not _has(there, uri[len(old) :])
        ]
        for (table, column), changes in moves.items():
            database.executemany(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", changes)
        update = "UPDATE experiments SET artifact_location = ? WHERE artifact_location = ?"
        database.execute(update, [new, old])


def _has(folder: Path, rest_of_uri: str) -> bool:
    return (folder / unquote(rest_of_uri).lstrip("/")).exists()
