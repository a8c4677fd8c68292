"""One config file, put in the form that Hydra merges.

A stage's settings may be written under `stages.NAME`, or under `NAME` for short. Each file gets
both, so the later file wins whichever it uses. `folded` then keeps the long form alone.
"""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtflow.config.settings import Settings
from trtflow.entry.yaml_files import Tree, merge, nested
from trtflow.flow.typed import locate, settings_of
from trtflow.records.manifest import to_json
from trtflow.system.errors import TrtflowError

OWN_KEYS = (*settings_of(Settings), "stages", "data_part")
"""Any other top-level key is a stage's name, or a value of the user's for `${...}`."""


@functools.cache
def default_settings() -> Tree:
    defaults: Tree = to_json(Settings())
    return defaults


def references_in(tree: object) -> set[str]:
    """The keys that its `${...}` name."""
    return set(re.findall(r"\$\{\.*([\w.-]*\w)", repr(tree)))


def take_defaults(tree: Tree, file: Path) -> list[Any]:
    """Remove the defaults list. Every run has a pipeline, so naming one overrides it."""
    entries = tree.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise TrtflowError(f"`defaults` in {file} must be a list, such as [base, _self_].")
    chosen = [each for each in entries if _group(each) == "pipeline"]
    others = [each for each in entries if each not in chosen]
    return others + [{"override /pipeline": name} for each in chosen for name in each.values()]


def _group(entry: object) -> str | None:
    return str(next(iter(entry), "")).lstrip("/") if isinstance(entry, Mapping) else None


def main_defaults(entries: list[Any], experiment_first: bool) -> list[Any]:
    """The main config's defaults list, with trtflow's own ahead of it."""
    first: list[Any] = ["trtflow_defaults", {"pipeline": "default"}]
    if experiment_first and "experiment" not in map(_group, entries):
        first.append({"experiment": None})
    return [*first, *entries] if "_self_" in entries else [*first, *entries, "_self_"]


def normalized(tree: Tree) -> Tree:
    # A section whose settings are all commented out means the defaults; only `stages` can drop one.
    tree = {
        key: value
        for key, value in nested(tree).items()
        if value is not None or default_settings().get(key, {}) is None
    }
    if not isinstance(stages := tree.get("stages", {}), Mapping):
        raise TrtflowError("`stages` must map each stage's name to its `_target_` and settings.")
    return merge({name: stages[name] for name in stages if name not in OWN_KEYS}, tree)


def folded(tree: Tree) -> Tree:
    stages = tree.get("stages") or {}
    short = {
        name: value
        for name, value in tree.items()
        if name in stages and name not in OWN_KEYS and (stages[name] or value is None)
    }
    rest = {key: value for key, value in tree.items() if key not in short}
    return rest | {"stages": merge(stages, {k: v for k, v in short.items() if v is not None})}


def with_every_setting(tree: Tree) -> Tree:
    names = {
        name: dict.fromkeys(settings_of(locate(stage["_target_"])))
        for name, stage in tree.get("stages", {}).items()
        if stage and "_target_" in stage
    }
    return merge(default_settings() | names, tree)
