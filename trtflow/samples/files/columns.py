"""Which columns of a table hold its samples: texts, pairs of texts, or the names of files."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtflow.samples.files.choosing import ENDINGS
from trtflow.samples.files.tables import Row
from trtflow.samples.records import is_label
from trtflow.system.errors import TrtflowError, listed, unknown

_FIRST = r"text|sentence|query|question|premise|(text|sentence|question)_?[1a]"
_SURELY_SECOND = r"text_pair|hypothesis|(text|sentence|question)_?[2b]"
_SECOND = f"{_SURELY_SECOND}|passage|document|context|answer"
_HEADING = re.compile(r"(?!-?\d+$)[\w#:-]*( [\w-]+)?")


def file_column(path: Path, rows: Sequence[Row], asked: Sequence[str]) -> str | None:
    """The one that names images or sounds, if there is one."""
    if len(asked) > 1:
        return None
    found = [name for name in asked or rows[0] if _names_files(rows, name)]
    if len(found) > 1:
        raise TrtflowError(
            f"data: {listed(found)} of {path} each name files.\n"
            f"  Name the one with the samples:  {columns_override(found[:1])}"
        )
    if found and Path(found[0]).suffix.lower() in ENDINGS:
        raise _no_header(path)
    return found[0] if found else None


def advice_for_texts(rows: Sequence[Row]) -> str:
    """For a table that names files, beside texts."""
    names = [name for name in rows[0] if _has_words(rows, name) and not _names_files(rows, name)]
    return f" To read its texts instead:  {columns_override(names[:1])}" if names else ""


def columns_override(columns: Sequence[str]) -> str:
    return f"'preprocess.columns={json.dumps(list(columns), ensure_ascii=False)}'"


def _names_files(rows: Sequence[Row], name: str) -> bool:
    cells = [cell for row in rows if (cell := str(row.get(name) or "").strip())]
    return bool(cells) and all(Path(c).suffix.lower() in ENDINGS and "://" not in c for c in cells)


def text_columns(path: Path, rows: Sequence[Row], asked: Sequence[str]) -> list[str]:
    names = list(rows[0])
    for name in (name for name in asked if name not in names):
        raise TrtflowError(f"preprocess.columns: in {path.name}, {unknown('column', name, names)}")
    if asked:
        return list(asked)
    first, second = (
        [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]
        for pattern in (_FIRST, _SECOND)
    )
    worded = [name for name in names if not is_label(name) and _has_words(rows, name)]
    if len(first) == 1 and len(second) <= 1:
        if second:  # an answer or a document may be only a label or an id
            is_clear = second[0] in worded or bool(re.fullmatch(_SURELY_SECOND, second[0].lower()))
        else:  # the other half of a pair may have any name
            is_clear = first[0].lower() in ("text", "sentence") or worded == first
        if is_clear or not worded:
            return first + second
        raise _which_column(path, names, sorted(worded, key=lambda name: name not in first))
    if path.suffix.lower() != ".jsonl" and not all(map(_HEADING.fullmatch, names)):
        raise _no_header(path)
    if len(worded) != 1:
        raise _which_column(path, names, worded)
    return worded


def _no_header(path: Path) -> TrtflowError:
    return TrtflowError(
        f"data: the first row of {path} must name its columns, as in  text,labels\n"
        "  A file with one sample a line and no header ends in .txt."
    )


def _which_column(path: Path, names: Sequence[str], likely: Sequence[str]) -> TrtflowError:
    return TrtflowError(
        f"data: which column of {path} holds the texts? It has {listed(names)}.\n"
        f"  Name one, or the two of a pair:  {columns_override(likely[:2] or names[:1])}"
    )


def _has_words(rows: Sequence[Mapping[str, Any]], name: str) -> bool:
    """Ids, numbers and dates have no space between letters, nor any script but Latin."""
    cells = (row.get(name) for row in rows)
    return any(
        isinstance(c, str) and re.search(r"[^\W\d]\W* [^\W\d]|[^\0-\u024f]", c) for c in cells
    )
