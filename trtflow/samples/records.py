"""Samples as they are read."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
LABELS = "labels"


@dataclass(frozen=True)
class Record:
    """One file's arrays, or a batch of samples, by the model's names. Large ones are mapped."""

    label: str
    inputs: Arrays
    expected: Arrays
    names: tuple[str, ...] = ()
    """Of its rows, where each is a file or a line."""
    columns: Arrays = field(default_factory=dict)
    """Labels, and whatever else the data has for each row."""


def stacked(rows: Sequence[Any]) -> np.ndarray:
    """One array; where the rows differ in shape, an array of arrays."""
    if len({np.shape(row) for row in rows}) == 1 and not isinstance(rows[0], str):
        return np.stack(rows)
    ragged = np.empty(len(rows), object)
    for index, row in enumerate(rows):
        ragged[index] = row
    return ragged


def save_arrays(path: Path, arrays: Arrays) -> None:
    """As a .npz. np.savez reserves some names."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def is_label(name: str) -> bool:
    return name.casefold() in ("label", LABELS)
