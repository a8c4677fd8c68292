"""Which files of a folder are samples."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trtflow.records.result import SWEEP_FILE
from trtflow.samples.files.choosing import ENDINGS
from trtflow.system.files import files_under

ARRAYS = (".npz", ".npy")
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini", "mlartifacts", "mlflow.db")
# Those of a cache, a run and a sweep, which `data=.` would else find under outputs/.
_OWN_FOLDERS = (("scratch", "entries"), (".lock", ".hydra"), (".lock", SWEEP_FILE))


@dataclass(frozen=True)
class Listing:
    """The samples are the arrays if there are any, and else the files of the commonest medium."""

    arrays: list[Path]
    media: list[Path]
    others: list[Path]

    @property
    def sample_files(self) -> list[Path]:
        """A folder of ONNX's test data is one sample, but several files."""
        return [file for each in self.arrays or self.media for file in files_under(each) or [each]]


def list_samples(path: Path) -> Listing:
    found = list(_files_in(path)) if path.is_dir() else [path]
    arrays = [each for each in found if each.suffix.lower() in ARRAYS or each.is_dir()]
    known = {each: ENDINGS[each.suffix.lower()] for each in found if each.suffix.lower() in ENDINGS}
    commonest = [medium for medium, _ in Counter(known.values()).most_common(1)]
    media = [each for each, medium in known.items() if medium in commonest]
    return Listing(arrays, media, sorted({*found} - {*arrays, *media}))


def _files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In subfolders too, but for hidden ones. A folder of ONNX's test data is one sample."""
    if any(folder.glob("input_*.pb")):
        yield folder
        return
    above = (*above, folder.resolve())
    for entry in sorted(folder.iterdir(), key=natural):
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above and not _is_own(entry):  # a link may lead back up
            yield from _files_in(entry, above)


def _is_own(folder: Path) -> bool:
    return any(all((folder / name).exists() for name in marks) for marks in _OWN_FOLDERS)


def natural(path: Path) -> list[object]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]
