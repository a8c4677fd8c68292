"""From overrides to one config: pipeline, experiment, `config=` file, then the command line."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trtflow import provider_options
from trtflow.entry.arguments import literal, parse
from trtflow.entry.pipelines import Tree, merge, read_pipeline, read_yaml, shipped
from trtflow.entry.pipelines import known as known_pipelines
from trtflow.flow import secrets
from trtflow.flow.errors import TrtflowError, unknown
from trtflow.flow.typed import leaves, locate, settings_of
from trtflow.manifest import to_json
from trtflow.settings import Settings

ROOT = "trtflow"
_OWN = tuple(settings_of(Settings))


@functools.cache
def loader() -> ConfigLoaderImpl:
    """Our own, not Hydra's global one, which may be serving the user's application."""
    return ConfigLoaderImpl(create_config_search_path(str(shipped("conf"))))


def is_hydras(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/", "experiment="))


@functools.lru_cache(maxsize=16)
def hydra_config(overrides: tuple[str, ...]) -> DictConfig:
    """What Hydra itself composes: its groups, such as experiments and launchers."""
    try:
        return loader().load_configuration(ROOT, list(overrides), RunMode.RUN)
    except HydraException as error:
        raise TrtflowError(str(error).partition("Config search path")[0].strip()) from None


def compose(overrides: Sequence[str]) -> Tree:
    """A plain tree with interpolations resolved and secrets hidden. Stages' defaults are not in it."""
    parsed = [parse(override) for override in overrides if not is_hydras(override)]
    for each in parsed:
        if each.is_sweep_override():
            raise TrtflowError(
                f"{each.input_line} has several values. To sweep over them, add -m; "
                "for one list, put them in brackets."
            )
    typed = {each.key_or_group: each.value() for each in parsed if not each.is_delete()}
    layers = []
    if groups := tuple(filter(is_hydras, overrides)):
        composed: Any = OmegaConf.to_container(hydra_config(groups))
        layers.append({key: value for key, value in composed.items() if key != "hydra"})
    if file := typed.get("config"):
        layers.append(read_yaml(Path(literal(file)).expanduser()))
    named = [layer["pipeline"] for layer in (*layers, typed) if layer.get("pipeline")]
    layers[:0] = read_pipeline(literal(str(named[-1])) if named else "default")

    tree: Tree = {"stages": {}}
    for layer in layers:
        tree = _apply(tree, layer)
    for each in parsed:
        tree = _override(tree, each)
    return secrets.hide(_resolve(merge(_defaults(), _with_provider_options(tree))))


def _with_provider_options(tree: Tree) -> Tree:
    """They become the settings that they stand for, and leave no trace of their own."""
    file, typed = tree.get("ort_file"), tree.get("ort") or {}
    if not isinstance(typed, Mapping):
        raise TrtflowError("`ort` holds options, as in +ort.NAME=VALUE. For a file:  ort_file=FILE")
    options = (read_yaml(Path(literal(file)).expanduser()) if file else {}) | dict(typed)

    def current(key: str) -> Any:
        node: Any = tree
        for step in key.split("."):
            node = node.get(step) if isinstance(node, Mapping) else None
        return node

    result: Tree = tree | {"ort": {}, "ort_file": None}
    for key, value in provider_options.translate(options, current).items():
        if key == "stream":
            raise TrtflowError(
                "a stream exists only in its process:  trtflow.load(PATH, ort={...})"
            )
        if key.startswith("stages.") and not current(key.rpartition(".")[0]):
            raise TrtflowError(f"a provider option sets {key}, but this pipeline lacks that stage.")
        for step in reversed(key.split(".")):
            value = {step: value}
        result = merge(result, value)
    return result


@functools.cache
def _defaults() -> Tree:
    defaults: Tree = to_json(Settings())
    return defaults


def _apply(tree: Tree, layer: Mapping[str, Any]) -> Tree:
    """Merge a layer, in which a stage's name stands for `stages.NAME`."""
    stages = layer.get("stages") or {}
    # A section whose settings are all commented out means the defaults; only `stages` can drop one.
    empty = [
        key
        for key, value in layer.items()
        if value is None and _defaults().get(key, {}) is not None
    ]
    layer = {key: value for key, value in layer.items() if key not in empty}
    if not isinstance(stages, Mapping):
        raise TrtflowError("`stages` must map each stage's name to its `_target_` and settings.")
    tree = merge(tree, {key: value for key, value in layer.items() if key in _OWN})
    tree = merge(tree, {"stages": stages})
    for key, value in layer.items():
        if key not in _OWN and key != "stages":
            if not tree["stages"].get(key):
                raise TrtflowError(_unknown_key(key, tree))
            tree = merge(tree, {"stages": {key: value}})
    return tree


def _unknown_key(key: str, tree: Tree) -> str:
    stages = {name: config for name, config in tree["stages"].items() if config}
    known = [*_OWN, *stages, "stages"]
    nested = [name for name, _ in leaves(Settings)]
    for name, config in stages.items():
        if isinstance(config, Mapping) and "_target_" in config:
            nested += [f"{name}.{setting}" for setting in settings_of(locate(config["_target_"]))]
    if homes := [name for name in nested if name.endswith(f".{key}")]:
        return f'unknown setting "{key}". Did you mean "{homes[0]}"?'
    if key in known_pipelines(installed=False):
        return f'"{key}" is a stage of another pipeline. Add:  pipeline={key}'
    return unknown("setting", key, known)


def _override(tree: Tree, override: Any) -> Tree:
    key: str = override.key_or_group
    path = key.split(".", 1) if key.startswith("dims.") else key.split(".")
    if path[0] not in _OWN and path[0] != "stages":
        if not tree["stages"].get(path[0]):
            raise TrtflowError(_unknown_key(path[0], tree))
        path.insert(0, "stages")
    changed: Tree = _set(tree, path, override, key)
    return changed


def _set(node: Any, path: list[str], override: Any, key: str) -> Any:
    if not path:
        value = override.value()
        return merge(node, value) if isinstance(value, dict) and isinstance(node, dict) else value
    step, *rest = path
    if isinstance(node, list):
        if not step.isdecimal() or int(step) >= len(node):
            raise TrtflowError(f"{key}: that list has {len(node)} items, counted from 0.")
        return [
            _set(item, rest, override, key) if i == int(step) else item
            for i, item in enumerate(node)
        ]
    node = dict(node) if isinstance(node, Mapping) else {}
    if override.is_delete() and not rest:
        if step not in node:
            raise TrtflowError(f"cannot drop {key}: {unknown('name', step, node)}")
        is_stage = isinstance(node[step], Mapping) and "_target_" in node[step]
        # A dropped stage stays as null, so that the saved config drops it too.
        return node | {step: None} if is_stage else {k: v for k, v in node.items() if k != step}
    return node | {step: _set(node.get(step), rest, override, key)}


def _resolve(tree: Tree) -> Tree:
    if "${" not in repr(tree):
        return tree
    setup_globals()
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
    except OmegaConfBaseException as error:
        raise TrtflowError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return resolved


@contextmanager
def untouched_hydra() -> Iterator[None]:
    """Launchers set Hydra's singletons, which may be serving the user's application."""
    config, job = HydraConfig.instance().cfg, copy.deepcopy(JobRuntime().conf)
    try:
        yield
    finally:
        HydraConfig.instance().cfg, JobRuntime().conf = config, job
