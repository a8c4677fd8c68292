"""Texts and pairs of texts, from a .txt, .csv, .tsv or .jsonl file. It is read row by row."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from trtflow.config.settings import Preprocess
from trtflow.samples.files.choosing import Chosen, Item, evenly
from trtflow.samples.records import LABELS, is_label
from trtflow.system.errors import TrtflowError, listed, unknown

ENDINGS = (".txt", ".csv", ".tsv", ".jsonl")
Row = dict[str, Any]
_FIRST = r"text|sentence|query|question|premise|(text|sentence|question)_?[1a]"
_SURELY_SECOND = r"text_pair|hypothesis|(text|sentence|question)_?[2b]"
_SECOND = f"{_SURELY_SECOND}|passage|document|context|answer"
_HEADING = re.compile(r"(?!-?\d+$)[\w#:-]*( [\w-]+)?")
_LONGEST_CELL = 2**24


def choose_texts(path: Path, asked: Preprocess, seed: int) -> Chosen:
    quoted = _has_quoting(path)
    first = [row for _, row in itertools.islice(_rows(path, quoted), 100)]
    if not first:
        raise TrtflowError(f"data: {path} holds no text.")
    columns = _text_columns(path, first, asked.columns)
    labels, total, has_only_pairs = set(), 0, path.suffix.lower() == ".txt"
    for item in _items(path, quoted, columns):
        total += 1
        labels.add(item.columns.get(LABELS))
        has_only_pairs = has_only_pairs and item.content[0].count("\t") == 1  # type: ignore[index]
    if not total:
        raise TrtflowError(f"data: {path} holds no text in {listed(columns)}.")
    wanted = set(evenly(total, asked.max_samples, seed))
    every = _items(path, quoted, columns, split=has_only_pairs)
    items = tuple(item for index, item in enumerate(every) if index in wanted)
    names = tuple(sorted(str(each) for each in labels - {None, ""}))
    was_picked = not asked.columns and any(name != LABELS for name in items[0].columns)
    return Chosen("text", items, total, names, tuple(columns) if was_picked else ())


def _items(
    path: Path, quoted: bool, columns: Sequence[str], *, split: bool = False
) -> Iterator[Item]:
    for line, row in _rows(path, quoted):
        texts = [row.get(name) for name in columns]
        if not all(isinstance(text, str) for text in texts):
            raise TrtflowError(f"data: line {line} of {path} has no text in {listed(columns)}.")
        others = {
            LABELS if is_label(name) else name: _plain(value)
            for name, value in row.items()
            if name not in columns
        }
        content = str(texts[0]).split("\t") if split else map(str, texts)
        stripped = tuple(text.strip().replace("\r\n", "\n") for text in content)
        if any(stripped):
            yield Item(f"line {line} of {path.name}", stripped, others)


def _plain(value: Any) -> Any:
    """A list or an object of a .jsonl stays JSON, since a column is one array."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else value


def _rows(path: Path, quoted: bool) -> Iterator[tuple[int, Row]]:
    """Each row that is not blank, with the number of its line."""
    reader = {".txt": _lines, ".jsonl": _objects}.get(path.suffix.lower())
    with _opened(path) as file:
        yield from reader(file) if reader else _cells(file, quoted)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise TrtflowError(f"data: {path} is not UTF-8. Save it as UTF-8.") from None
    except (ValueError, csv.Error) as error:
        raise TrtflowError(f"data: cannot read {path}: {error}") from None


def _lines(file: TextIO) -> Iterator[tuple[int, Row]]:
    for number, line in enumerate(file, 1):
        if "\0" in line:
            raise ValueError(f"line {number} has a zero byte. Save it as UTF-8.")
        if line.strip():
            yield number, {"text": line.strip()}


def _objects(file: TextIO) -> Iterator[tuple[int, Row]]:
    for number, line in _lines(file):
        try:
            value = json.loads(line["text"])
        except ValueError as error:
            raise ValueError(f"line {number} is not JSON: {error}") from None
        yield number, value if isinstance(value, dict) else {"text": value}


def _cells(file: TextIO, quoted: bool) -> Iterator[tuple[int, Row]]:
    """The separator is the one that the header has most of."""
    header = _header(file)
    separator = max("\t;,", key=header.count)
    if named := re.fullmatch(r"sep=(.)\s*", header):  # Excel's own first line
        separator = named[1]
    is_tsv = str(file.name).lower().endswith(".tsv")
    file.seek(0)
    reader = _reader(file, "\t" if is_tsv else separator, quoted)
    filled = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        if named:
            next(filled)
        names = [name.strip() for name in next(filled, [])]
        for cells in filled:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError(
                    f"line {reader.line_num} has {len(cells)} cells, and the header {len(names)}."
                    f' Put quotes around a text with "{separator}" in it.'
                )
            yield (
                reader.line_num,
                dict(itertools.zip_longest(names, cells[: len(names)], fillvalue="")),
            )
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}. Check its quotes.") from None


def _header(file: TextIO) -> str:
    return next((line for line in file if line.strip()), "")


def _has_quoting(path: Path) -> bool:
    """For a TSV this can take the whole file, so it is decided once."""
    if path.suffix.lower() != ".tsv":
        return True
    with _opened(path) as file:
        return _header(file).startswith('"') or _is_quoted_tsv(file)


def _is_quoted_tsv(file: TextIO) -> bool:
    """As pandas and Excel write one. Without a sign of that, a quote is only a character."""

    def is_regular(*, quoted: bool) -> bool:
        file.seek(0)
        try:
            return len({len(row) for row in _reader(file, "\t", quoted) if row}) == 1
        except csv.Error:
            return False

    file.seek(0)
    doubles_quotes = any('""' in line for line in file)
    return is_regular(quoted=True) and (doubles_quotes or not is_regular(quoted=False))


def _reader(file: TextIO, separator: str, quoted: bool) -> Any:
    csv.field_size_limit(_LONGEST_CELL)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(
        file, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )


def _text_columns(path: Path, rows: Sequence[Row], asked: Sequence[str]) -> list[str]:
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
        raise TrtflowError(
            f"data: the first row of {path} must name its columns, as in  text,labels\n"
            "  A file with one text a line and no header ends in .txt."
        )
    if len(worded) != 1:
        raise _which_column(path, names, worded)
    return worded


def _which_column(path: Path, names: Sequence[str], likely: Sequence[str]) -> TrtflowError:
    example = json.dumps(likely[:2] or names[:1], ensure_ascii=False)
    return TrtflowError(
        f"data: which column of {path} holds the texts? It has {listed(names)}.\n"
        f"  Name one, or the two of a pair:  'preprocess.columns={example}'"
    )


def _has_words(rows: Sequence[Mapping[str, Any]], name: str) -> bool:
    """Ids, numbers and dates have no space between letters, nor any script but Latin."""
    cells = (row.get(name) for row in rows)
    return any(
        isinstance(c, str) and re.search(r"[^\W\d]\W* [^\W\d]|[^\0-\u024f]", c) for c in cells
    )
