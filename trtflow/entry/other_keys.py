"""Top-level keys that are neither settings nor stages of this pipeline.

A shared file may hold the settings of other pipelines' stages, and values of the user's own for
`${...}`. Anything else would be dropped in silence, so it is refused.
"""

from collections.abc import Collection, Iterator, Mapping

from trtflow.config.settings import Settings
from trtflow.entry import pipelines
from trtflow.entry.hydra_files import Files
from trtflow.entry.layers import OWN_KEYS, references_in
from trtflow.entry.yaml_files import Tree
from trtflow.flow.stage import RESERVED
from trtflow.flow.typed import leaves, locate, settings_of
from trtflow.system.errors import TrtflowError, unknown

_NO_PACKAGE = "A group's file that sets trtflow's settings starts, before any comment, with:  # @package _global_"


def check(tree: Tree, from_files: Tree, typed: Collection[str], files: Files) -> None:
    """`typed` holds the keys that the command line sets."""
    used = files.references | references_in(tree)
    keys = [str(key) for key in tree if key not in OWN_KEYS]
    unused = [key for key in keys if not _is_used(key, used)]
    targets = pipelines.stage_targets(files.folders) if unused else {}
    for key in keys:
        is_typed = any(each.partition(".")[0] == key for each in typed)
        if key not in unused:
            _check_own_values(key, tree, from_files, used)
        elif is_typed or not _is_for_another_pipeline(key, targets.get(key), tree, files):
            raise TrtflowError(_unknown_key(key, targets.get(key), tree["stages"], files))


def _is_used(key: str, used: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in used)


def _keys(value: object, key: str) -> Iterator[str]:
    yield key
    for name, item in value.items() if isinstance(value, Mapping) else ():
        yield from _keys(item, f"{key}.{name}")


def _check_own_values(key: str, tree: Tree, from_files: Tree, used: Collection[str]) -> None:
    written = list(_keys(from_files.get(key), key))
    for each in (each for each in _keys(tree[key], key) if not _is_used(each, used)):
        if each not in written:
            raise TrtflowError(unknown("key", each, written))
        if each.rpartition(".")[2] in (*OWN_KEYS, *tree["stages"]):
            raise TrtflowError(f"{each} has no effect: no ${{...}} uses it.\n  {_NO_PACKAGE}")


def _is_for_another_pipeline(key: str, target: str | None, tree: Tree, files: Files) -> bool:
    """`target` is the function of the stage that some pipeline calls `key`."""
    if files.config_file and tree["pipeline"] == "default" and key not in tree["stages"]:
        return False  # more likely, `pipeline=` was forgotten
    if not (target and isinstance(tree[key], Mapping)) or _name_of(target, tree["stages"]):
        return False
    known = [*settings_of(locate(target)), *RESERVED]
    for name in (name for name in tree[key] if name not in known):
        raise TrtflowError(unknown("setting", f"{key}.{name}", (f"{key}.{k}" for k in known)))
    return True


def _name_of(target: str, stages: Tree) -> str | None:
    names = (name for name, each in stages.items() if each and each.get("_target_") == target)
    return next(names, None)


def stage_settings(stages: Tree) -> list[str]:
    """Each one's key, as STAGE.SETTING."""
    return [
        f"{name}.{setting}"
        for name, config in stages.items()
        if isinstance(config, Mapping) and "_target_" in config
        for setting in settings_of(locate(config["_target_"]))
    ]


def _unknown_key(key: str, target: str | None, stages: Tree, files: Files) -> str:
    if files.options(key):
        return f'the config group "{key}" has no effect: no ${{...}} uses it.\n  {_NO_PACKAGE}'
    if target and (name := _name_of(target, stages)):
        return (
            f'this pipeline calls the stage "{key}" "{name}". Write its settings under that name.'
        )
    keys = [*(name for name, _ in leaves(Settings)), *stage_settings(stages)]
    if homes := [name for name in keys if name.endswith(f".{key}")]:
        return f'unknown setting "{key}". Did you mean "{homes[0]}"?'
    if key in pipelines.known() and key not in stages:
        return f'"{key}" is a stage of another pipeline. Add:  pipeline={key}'
    if target:
        return f'"{key}" is a stage that this pipeline does not have.'
    known = [*settings_of(Settings), "stages", *(name for name in stages if stages[name])]
    return f"{unknown('setting', key, known)}\n  A key of your own must be used by some ${{...}}."
