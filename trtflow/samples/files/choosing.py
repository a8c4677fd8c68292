"""Which of a set's images, sounds or texts are used, and their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from trtflow.artifacts import Medium
from trtflow.samples.files.values import Notation
from trtflow.samples.records import LABELS

ENDINGS: dict[str, Medium] = {
    **dict.fromkeys(
        (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif"),
        "image",
    ),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"), "sound"),
}


@dataclass(frozen=True)
class Item:
    """One sample: a file, or a text or a pair of them."""

    name: str
    content: Path | tuple[str, ...]
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Chosen:
    medium: Medium
    items: tuple[Item, ...]
    total: int
    labels: tuple[str, ...] = ()
    """All that the whole set has."""
    read_from: tuple[str, ...] = ()
    """Of a table, the columns with the texts or the files' names."""
    skipped: int = 0
    """How many rows have nothing in those."""
    notation: Notation = "point"

    @property
    def is_portable(self) -> bool:
        """Whether its files are named from one folder, and lie below it."""
        names = (PureWindowsPath(item.name) for item in self.items)
        return not any(name.anchor or ".." in name.parts for name in names)

    @property
    def files(self) -> list[Path]:
        return [item.content for item in self.items if isinstance(item.content, Path)]


def evenly(total: int, most: int, seed: int) -> list[int]:
    """One index from each of `most` equal stretches, so that no part of a sorted set is missed."""
    if total <= most:
        return list(range(total))
    edges = np.arange(most + 1) * total // most
    return list(map(int, np.random.default_rng(seed).integers(edges[:-1], edges[1:])))


def choose_files(root: Path, paths: Sequence[Path], most: int, seed: int) -> Chosen:
    folders = [_label(path.parent.relative_to(root)) for path in paths]
    labels = sorted(set(folders) - {""})
    items = tuple(
        Item(
            paths[index].relative_to(root).as_posix(),
            paths[index],
            {LABELS: folders[index]} if labels else {},
        )
        for index in evenly(len(paths), most, seed)
    )
    return Chosen(ENDINGS[paths[0].suffix.lower()], items, len(paths), tuple(labels))


def _label(folder: Path) -> str:
    """Its own name, but for a folder such as cat/images."""
    is_inner = folder.name.lower() in ("images", "audio") and folder.parent.name
    return folder.parent.name if is_inner else folder.name
