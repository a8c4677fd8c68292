"""Hydra's flags that tell of a config and run nothing."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import hydra
from omegaconf import OmegaConf

from trtflow.entry.arguments import Arguments, first_values, is_flag, key_of, prepare
from trtflow.entry.choices import files_of, split
from trtflow.entry.compose import Composer
from trtflow.entry.hydra_files import VERSION_BASE, Files, own_hydra
from trtflow.entry.job import Job
from trtflow.entry.layers import OWN_KEYS
from trtflow.entry.yaml_files import to_yaml
from trtflow.system import secrets
from trtflow.system.errors import TrtflowError, unknown


def show(arguments: Arguments) -> None:
    flags, overrides = arguments.flags, arguments.overrides
    if "--multirun" in flags:
        overrides = tuple(first_values(overrides))
    if "--cfg" in flags:
        print(_config_text(overrides, flags["--cfg"], flags.get("--package")), end="")
    elif "--shell-completion" in flags:
        _complete(overrides)
    elif "--info" in flags:
        choices, values = split(overrides)
        _, choices = choices.compose()
        # Hydra would take a setting that is named like a group for a choice in that group.
        values = [
            v for v in values if key_of(v) != "pipeline" and not choices.files.options(key_of(v))
        ]
        added = [each if each.startswith("~") else f"++{each}" for each in values]
        _run_hydra(choices.files, [*choices.overrides, *added, "--info", flags["--info"]])
    elif "--hydra-help" in flags:
        _run_hydra(files_of(overrides), ["--hydra-help"])
    else:
        raise TrtflowError("--package and --resolve go with --cfg.")


def _config_text(overrides: Sequence[str], kind: str, package: str | None) -> str:
    """The job's config is shown as it would run: checked, resolved and with every default."""
    composed = Composer()(overrides)
    shown: Any = {} if kind == "hydra" else Job.of(composed.tree, overrides).config
    if kind != "job":
        own: Any = OmegaConf.to_container(composed.hydra, enum_to_str=True)
        shown = {"hydra": secrets.hide({k: v for k, v in own.items() if "help" not in k})} | shown
    escapes = kind == "job"  # so that `config=` reads it back; Hydra's own part is not resolved
    if package in (None, "_global_"):
        return to_yaml(shown, escapes=escapes)
    own_keys = (key for key in composed.given if key not in OWN_KEYS)
    shown = secrets.hide(composed.resolved(*own_keys)) | shown.get("stages", {}) | shown
    for step in str(package).split("."):
        if not isinstance(shown, dict) or step not in shown:
            raise TrtflowError(unknown("package", step, shown if isinstance(shown, dict) else ()))
        shown = shown[step]
    if isinstance(shown, dict):
        return f"# @package {package}\n{to_yaml(shown, escapes=escapes)}"
    return f"{shown}\n"


def _complete(overrides: Sequence[str]) -> None:
    """Hydra gets the line without the values on it, which it could not read."""
    *typed, last = os.environ.get("COMP_LINE", "").split(" ")
    first = next((i for i, word in enumerate(typed) if word.endswith(("trtflow", "run"))), 0)
    try:
        choices, _ = split(prepare(filter(None, typed[first + 1 :])).overrides)
        _, choices = choices.compose()
    except TrtflowError:
        choices, _ = split(())
    os.environ["COMP_LINE"] = " ".join(["trtflow", *choices.overrides, last])
    words = [word for word in overrides if not is_flag(word)]
    _run_hydra(replace(choices.files, with_defaults=True), ["--shell-completion", *words])


def _run_hydra(files: Files, words: Sequence[str]) -> None:
    sys.argv = ["trtflow", *words]
    with own_hydra(files):
        hydra.main(None, files.main, VERSION_BASE)(lambda config: None)()
