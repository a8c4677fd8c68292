"""A column's values as one array. A CSV and a folder's name have only text, even for numbers."""

import re
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from trtflow.samples.records import stacked

Notation = Literal["json", "point", "comma"]
"""Whether values have their own types, or are text with this decimal mark."""
_TRUTHS = {"false": "0", "true": "1"}


def column_of(values: list[Any], notation: Notation, *, is_label: bool) -> np.ndarray:
    """An empty cell among numbers is NaN, but for a label. Ids stay as they are written."""
    if any(isinstance(value, list | dict) for value in values):
        return stacked([_as_array(value) for value in values])
    written, filled = np.array(list(map(str, values)), object), [v for v in values if v != ""]
    has_ids = any(
        isinstance(v, str) and (notation == "json" or re.match(r"0\d", v)) for v in filled
    )
    if not filled or (len(filled) < len(values) if is_label else has_ids):
        return written
    if notation == "comma" and "." not in "".join(map(str, filled)):  # 1.250 may be thousands
        filled = [str(value).replace(",", ".") for value in filled]
    numbers = as_column(filled)
    spellings = {re.sub(r"\.0+$", "", str(value).lower()) for value in filled}
    is_lossy = numbers.dtype.kind == "f" and len(np.unique(numbers)) < len(spellings)  # 1.1, 1.10
    if numbers.dtype == object or is_lossy:
        return written
    if len(filled) == len(values):
        return numbers
    with_gaps = np.full(len(values), np.nan)
    with_gaps[written != ""] = numbers
    return with_gaps


def as_column(values: list[Any]) -> np.ndarray:
    """Numbers where every value is one."""
    texts = [str(int(value) if isinstance(value, bool) else value) for value in values]
    if all(text.lower() in _TRUTHS for text in texts):
        texts = [_TRUTHS[text.lower()] for text in texts]
    for kind in (np.int64, np.float64):
        with suppress(ValueError, OverflowError):
            return np.array(texts, kind)
    return np.array(texts, object)


def _as_array(value: Any) -> np.ndarray:
    try:
        return np.array(value)
    except ValueError:  # lists of unequal length, such as polygons
        return np.array(value, object)
