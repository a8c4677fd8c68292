"""A table's rows as samples."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from trtflow.config.settings import Preprocess
from trtflow.samples.files.choosing import ENDINGS, Chosen, Item, evenly
from trtflow.samples.files.columns import advice_for_texts, file_column, text_columns
from trtflow.samples.files.tables import Row, Table
from trtflow.samples.records import LABELS, is_label
from trtflow.system.errors import TrtflowError, listed


def choose_rows(path: Path, asked: Preprocess, seed: int) -> Chosen:
    table = Table(path)
    first = [row for _, row in itertools.islice(table.rows(), 100)]
    if not first:
        raise TrtflowError(f"data: {path} holds no text.")
    of_files = file_column(path, first, asked.columns)
    columns = [of_files] if of_files else text_columns(path, first, asked.columns)
    labels, total, empty, has_only_pairs = set(), 0, 0, path.suffix.lower() == ".txt"
    for _, texts, others in _split(table, columns):
        if not any(texts):
            empty += 1
            continue
        total += 1
        if not isinstance(label := others.get(LABELS, ""), list | dict):
            labels.add(str(label))
        has_only_pairs = has_only_pairs and texts[0].count("\t") == 1
    if not total:
        raise TrtflowError(f"data: {path} holds no text in {listed(columns)}.")
    wanted, items = set(evenly(total, asked.max_samples, seed)), []
    filled = (row for row in _split(table, columns) if any(row[1]))
    for line, texts, others in (row for index, row in enumerate(filled) if index in wanted):
        if of_files:
            items.append(
                Item(f"{texts[0]} (line {line})", _file(path, line, texts[0], first), others)
            )
        else:
            texts = tuple(map(str.strip, texts[0].split("\t"))) if has_only_pairs else texts
            items.append(Item(f"line {line} of {path.name}", texts, others))
    names = tuple(sorted(labels - {""}))
    chosen = Chosen("text", tuple(items), total, names, tuple(columns), empty, table.notation)
    if isinstance(file := items[0].content, Path):
        # Samples take their roles in turn, so labels that alternate would each get one role.
        items.sort(key=lambda item: str(item.columns.get(LABELS)))
        return replace(chosen, medium=ENDINGS[file.suffix.lower()], items=tuple(items))
    return chosen


def _file(table: Path, line: int, cell: str, first: Sequence[Row]) -> Path:
    file = table.parent / PureWindowsPath(cell).as_posix()
    if not file.is_file() or file.suffix.lower() not in ENDINGS:
        raise TrtflowError(
            f"data: line {line} of {table} names {cell}, but there is no image or sound at {file}."
            f"\n  A path starts from the table's folder.{advice_for_texts(first)}"
        )
    return file


def _split(
    table: Table, columns: Sequence[str]
) -> Iterator[tuple[int, tuple[str, ...], dict[str, Any]]]:
    """Each row's line, its cells in `columns`, and its other cells by name."""
    for line, row in table.rows():
        texts = [row.get(name) for name in columns]
        if not all(isinstance(text, str) for text in texts):
            raise TrtflowError(
                f"data: line {line} of {table.path} has no text in {listed(columns)}."
            )
        others = {
            LABELS if is_label(name) else name: _plain(value)
            for name, value in row.items()
            if name not in columns
        }
        yield line, tuple(str(text).strip().replace("\r\n", "\n") for text in texts), others


def _plain(value: Any) -> Any:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else value
