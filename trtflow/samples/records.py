"""Samples as they are read."""

from dataclasses import dataclass, field

import numpy as np

Arrays = dict[str, np.ndarray]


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
