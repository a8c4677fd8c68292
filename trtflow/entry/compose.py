"""From overrides to one config.

Hydra merges the files. The command line's values are set afterwards, as its `++KEY=VALUE` would set
them, so that the variants of a sweep can share one composition.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trtflow.config import provider_options
from trtflow.entry import other_keys
from trtflow.entry.arguments import (
    as_typed,
    first_values,
    is_flag,
    is_sweep,
    key_of,
    literal,
    parse,
)
from trtflow.entry.choices import Choices, split
from trtflow.entry.hydra_files import Files, own_hydra
from trtflow.entry.layers import OWN_KEYS, default_settings, folded
from trtflow.entry.yaml_files import Tree, merge, nested, read_yaml
from trtflow.system import secrets
from trtflow.system.errors import TrtflowError, unknown

_DATED = "${output_dir}/${now:%Y-%m-%d}/${now:%H-%M-%S}"


@dataclass(frozen=True)
class Composed:
    """What the user has `given`, and Hydra's own config, which the variants of a sweep share."""

    given: Tree
    hydra: DictConfig
    overrides: tuple[str, ...]

    @functools.cached_property
    def tree(self) -> Tree:
        """With interpolations resolved and secrets hidden. Stages' defaults are not in it."""
        tree = merge(default_settings(), {k: v for k, v in self.given.items() if k in OWN_KEYS})
        if re.search(r"\$\{|'\?\?\?'", repr(tree)):
            tree = self.resolved(*tree)
        hidden: Tree = secrets.hide(tree)
        return hidden

    def whole(self) -> DictConfig:
        """A new config as a Hydra application has it, with `hydra` in it."""
        short = {
            name: f"${{stages.{name}}}" for name in self.given["stages"] if str(name).isidentifier()
        }
        config = OmegaConf.create(short | merge(default_settings(), self.given))
        config.hydra = self.hydra
        own = [o for o in self.overrides if not (is_flag(o) or key_of(o).startswith("hydra"))]
        naming = config.hydra.job.config.override_dirname
        named = (as_typed(each) for each in own if key_of(each) not in naming.exclude_keys)
        config.hydra.job.override_dirname = naming.item_sep.join(
            sorted(each.replace("=", naming.kv_sep, 1).replace("${", "") for each in named)
        )
        return config

    def resolved(self, *keys: str) -> Tree:
        config, values = self.whole(), {}
        with own_hydra():
            HydraConfig.instance().set_config(config)
            try:
                for key in keys:
                    value = OmegaConf.select(config, key, throw_on_missing=True)
                    if OmegaConf.is_config(value):
                        value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
                    values[key] = value
            except OmegaConfBaseException as error:
                problem = str(error).splitlines()[0]
                raise TrtflowError(f"{error.full_key or key}: {problem}") from None
        return values

    def environment(self) -> AbstractContextManager[None]:
        """With the variables of `hydra.job.env_set`."""
        key = "hydra.job.env_set"
        variables = self.resolved(key)[key] if self.hydra.job.env_set else {}
        return env_override({name: str(value) for name, value in variables.items()})

    def folder(self, kind: str) -> Path | None:
        """`hydra.run.dir` or `hydra.sweep.dir`, if the user has set it."""
        asked: Any = OmegaConf.to_container(self.hydra[kind])
        if asked["dir"] == _DATED:
            return None
        key = f"hydra.{kind}.dir"
        return Path(str(self.resolved(key)[key])).expanduser().absolute()


class Composer:
    """It reads each file once, so make a new one for each command."""

    def __init__(self) -> None:
        self._composed: dict[Choices, tuple[Tree, DictConfig, Files]] = {}

    def _from_files(self, choices: Choices) -> tuple[Tree, DictConfig, Files]:
        if choices not in self._composed:
            config, _ = choices.compose()
            _refuse_what_would_be_ignored(config.hydra)
            tree: Any = OmegaConf.to_container(config)
            del tree["hydra"]
            tree["pipeline"] = tree.get("pipeline") or unquote(
                config.hydra.runtime.choices.pipeline
            )
            self._composed[choices] = folded(tree), config.hydra, choices.files
        return self._composed[choices]

    def hydra(self, overrides: Sequence[str]) -> DictConfig:
        """Hydra's own config. Of a sweep, it is the first variant's."""
        choices, _ = split(first_values(overrides))
        return self._from_files(choices)[1]

    def unchecked(self, overrides: Sequence[str]) -> Composed:
        """With any keys at all. Of a sweep, it is the first variant."""
        choices, values = split(overrides := first_values(overrides))
        tree, hydra, _ = self._from_files(choices)
        return Composed(_with_values(tree, values), hydra, tuple(overrides))

    def __call__(self, overrides: Sequence[str]) -> Composed:
        for word in filter(is_sweep, overrides):
            raise TrtflowError(
                f"{word} has several values. To sweep over them, add -m; "
                "for one list, put them in brackets."
            )
        choices, values = split(overrides)
        from_files, hydra, files = self._from_files(choices)
        given = _with_values(from_files, values)
        other_keys.check(given, from_files, list(map(key_of, values)), files)
        return Composed(_with_provider_options(given), hydra, tuple(overrides))


def compose(overrides: Sequence[str]) -> Tree:
    return Composer()(overrides).tree


def _refuse_what_would_be_ignored(hydra: DictConfig) -> None:
    sweep: Any = OmegaConf.to_container(hydra.sweep)
    if hydra.job.chdir:
        raise TrtflowError("hydra.job.chdir can't be true: paths start from the working folder.")
    if hydra.callbacks:
        raise TrtflowError(
            "hydra.callbacks are not called. Write a stage, or a hook for trtflow.run."
        )
    if sweep["subdir"] != "${hydra.job.num}":
        raise TrtflowError(
            "hydra.sweep.subdir can't be set: resume finds variants by their number."
        )


def _with_values(tree: Tree, words: Sequence[str]) -> Tree:
    config = OmegaConf.create(tree)
    for word in words:
        _set(config, word)
    changed: Any = OmegaConf.to_container(config)
    return folded(changed)


def _set(config: DictConfig, word: str) -> None:
    override, key = parse(word), key_of(word)
    first, _, rest = key.partition(".")
    if first not in OWN_KEYS and config.stages.get(first):
        key = f"stages.{key}"
    # A dimension's name may hold a dot.
    parent, name = ("dims", rest) if first == "dims" and rest else key.rpartition(".")[::2]
    try:
        if not override.is_delete():
            value = override.value()
            key, value = ("dims", {name: value}) if parent == "dims" else (key, value)
            OmegaConf.update(config, key, value, force_add=True)
            return
        section = OmegaConf.select(config, parent, default={})
        if name not in list(section):
            raise TrtflowError(f"cannot drop {key}: {unknown('name', name, map(str, section))}")
        if parent == "stages":
            section[name] = None  # so that the saved config drops it too
        else:
            del section[name]
    except (OmegaConfBaseException, LookupError, TypeError, ValueError) as error:
        raise TrtflowError(f"cannot set {key}: {str(error).splitlines()[0]}") from None


def _with_provider_options(tree: Tree) -> Tree:
    """They become the settings that they stand for, and leave no trace of their own."""
    file, typed = tree.get("ort_file"), tree.get("ort") or {}
    if not isinstance(typed, Mapping):
        raise TrtflowError("`ort` holds options, as in +ort.NAME=VALUE. For a file:  ort_file=FILE")
    options = (read_yaml(Path(literal(file)).expanduser()) if file else {}) | dict(typed)

    def place(key: str) -> str:
        """A stage's setting belongs to whichever stage has it."""
        if not key.startswith("stages."):
            return key
        setting = key.rpartition(".")[2]
        homes = [
            each
            for each in other_keys.stage_settings(tree["stages"])
            if each.endswith(f".{setting}")
        ]
        if not homes:
            raise TrtflowError(f"a provider option sets {key}, but this pipeline lacks that stage.")
        return key if key.removeprefix("stages.") in homes else f"stages.{homes[0]}"

    def current(key: str) -> Any:
        node: Any = tree
        for step in place(key).split("."):
            node = node.get(step) if isinstance(node, Mapping) else None
        return node

    result: Tree = tree | {"ort": {}, "ort_file": None}
    for key, value in provider_options.translate(options, current).items():
        if key == "stream":
            raise TrtflowError(
                "a stream exists only in its process:  trtflow.load(PATH, ort={...})"
            )
        result = merge(result, nested({place(key): value}))
    return result
