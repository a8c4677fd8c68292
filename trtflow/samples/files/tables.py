"""Reading a .txt, .csv, .tsv or .jsonl file, row by row."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from trtflow.samples.files.values import Notation
from trtflow.samples.records import LABELS, is_label
from trtflow.system.errors import TrtflowError

ENDINGS = (".txt", ".csv", ".tsv", ".jsonl")
Row = dict[str, Any]
_NAMES_SEPARATOR = re.compile(r"sep=(.)\s*")  # Excel's own first line
_LONGEST_CELL = 2**24


class Table:
    def __init__(self, path: Path) -> None:
        self.path, self._quoted = path, _has_quoting(path)

    @property
    def notation(self) -> Notation:
        """Excel writes semicolons where the comma is the decimal mark."""
        if (ending := self.path.suffix.lower()) != ".csv":
            return "json" if ending == ".jsonl" else "point"
        with _opened(self.path) as file:
            return "comma" if _separator(_header(file)) == ";" else "point"

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Each row that is not blank, with the number of its line."""
        reader = {".txt": _lines, ".jsonl": _objects}.get(self.path.suffix.lower())
        with _opened(self.path) as file:
            yield from reader(file) if reader else _cells(file, self._quoted)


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
    header = _header(file)
    separator = _separator(header)
    is_tsv = str(file.name).lower().endswith(".tsv")
    file.seek(0)
    reader = _reader(file, "\t" if is_tsv else separator, quoted)
    filled = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        if _NAMES_SEPARATOR.fullmatch(header):
            next(filled)
        names = [name.strip() for name in next(filled, [])]
        counts = Counter(LABELS if is_label(name) else name for name in names if name)
        for name in (name for name, count in counts.items() if count > 1):
            raise ValueError(f'two columns stand for "{name}". Rename one.')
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


def _separator(header: str) -> str:
    named = _NAMES_SEPARATOR.fullmatch(header)
    return named[1] if named else max("\t;,", key=header.count)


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
    doubles_quotes = any(re.search(r'(^|\t)"[^\t]*""', line) for line in file)
    return is_regular(quoted=True) and (doubles_quotes or not is_regular(quoted=False))


def _reader(file: TextIO, separator: str, quoted: bool) -> Any:
    csv.field_size_limit(_LONGEST_CELL)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(
        file, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
