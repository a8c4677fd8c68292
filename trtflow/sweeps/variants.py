"""A sweep's variants: expanded from overrides, named by what differs, and kept in sweep.json."""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtflow.entry.arguments import as_typed, first_values, is_glob, is_sweep, parse
from trtflow.records.encryption import KEY_VARIABLE, LIBRARY_VARIABLE
from trtflow.records.manifest import FORMAT, from_json, read_record, to_json, write_record
from trtflow.records.result import FILE, SWEEP_FILE, Result
from trtflow.system.errors import TrtflowError

MOST = 5000
KEY_VARIABLES = (KEY_VARIABLE, LIBRARY_VARIABLE)
_STORE_VARIABLES = (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_REGISTRY_URI",
    "MLFLOW_EXPERIMENT_NAME",
    "MLFLOW_EXPERIMENT_ID",
)


@dataclass(frozen=True)
class Variant:
    """`config` is as composed when the sweep began, so a resumed one is the same sweep."""

    number: int
    name: str
    overrides: tuple[str, ...]
    config: dict[str, Any]
    problem: str | None = None

    def folder(self, sweep: Path) -> Path:
        return sweep / str(self.number)

    def result(self, sweep: Path) -> Result | None:
        folder = self.folder(sweep)
        return Result.read(folder) if (folder / FILE).exists() else None


@dataclass(frozen=True)
class SweepRecord:
    overrides: tuple[str, ...]
    directory: Path
    variants: tuple[Variant, ...]
    is_search: bool = False
    """Whether the folder is one run's, whose stage adds variants as it goes."""
    variables: tuple[str, ...] = ()
    """Those that were set, of the ones that say where its results go and how they are encrypted."""

    @classmethod
    def begun(
        cls,
        overrides: tuple[str, ...],
        variants: tuple[Variant, ...],
        *,
        tracks: bool,
        is_search: bool = False,
    ) -> "SweepRecord":
        variables = set_among((*KEY_VARIABLES, *(_STORE_VARIABLES if tracks else ())))
        return cls(overrides, Path.cwd(), variants, is_search, variables)

    def write(self, folder: Path) -> None:
        write_record(folder / SWEEP_FILE, {"format": FORMAT} | to_json(self))

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord":
        if not (folder / SWEEP_FILE).exists():
            raise TrtflowError(f"{folder} is not a sweep's folder: it has no {SWEEP_FILE}.")
        return from_json(cls, read_record(folder / SWEEP_FILE), folder / SWEEP_FILE)


def set_among(variables: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in variables if os.environ.get(name))


def unset_among(variables: Sequence[str]) -> list[str]:
    return [name for name in variables if not os.environ.get(name)]


def expand(overrides: Sequence[str]) -> list[tuple[str, tuple[str, ...]]]:
    """Each combination's name and overrides."""
    from trtflow.entry.choices import files_of  # a worker gets its variant without Hydra

    axes: dict[str, list[str]] = {}
    for text in overrides:
        axes.pop(key := text.partition("=")[0], None)
        if not is_sweep(text):
            axes[key] = [text]
        elif is_glob(text):
            options = parse(text).value().filter(files_of(first_values(overrides)).options(key))
            axes[key] = [f"{key}={option}" for option in options]
        elif text.startswith("hydra") or not parse(text).is_discrete_sweep():
            raise TrtflowError(
                f"cannot sweep over {text}. List a setting's values, use range(), or choose a hydra/sweeper."
            )
        else:
            values = itertools.islice(parse(text).sweep_string_iterator(), MOST + 1)
            axes[key] = list(dict.fromkeys(f"{key}={value}" for value in values))
    count = math.prod(map(len, axes.values()))
    if not 0 < count <= MOST:
        raise TrtflowError(
            f"a sweep has 1 to {MOST} variants; this one has {'more' if count else 'none'}."
        )
    varies = [len(values) > 1 for values in axes.values()]
    return [
        (" ".join(map(as_typed, itertools.compress(each, varies))) or "the only variant", each)
        for each in itertools.product(*axes.values())
    ]
