"""Hydra composes the config files that a command chooses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from trtflow.entry.arguments import is_flag, key_of, literal, parse, quote
from trtflow.entry.hydra_files import CONFIG_FILE, Files, initialize, own_hydra, pipeline_option
from trtflow.entry.layers import OWN_KEYS
from trtflow.entry.pipelines import shipped
from trtflow.system.errors import TrtflowError


@dataclass(frozen=True)
class Choices:
    """The overrides that decide which files are merged, and Hydra's own settings."""

    files: Files
    overrides: tuple[str, ...]

    def compose(self) -> tuple[DictConfig, "Choices"]:
        """The config, and these choices as Hydra must be given them."""
        try:
            with own_hydra(self.files):
                initialize()
                config = hydra.compose(self.files.main, list(self.overrides), True)
                named = config.get("pipeline")  # by a file, as a setting
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            # As for settings, a group that no defaults list has may be chosen without its "+".
            absent = re.match(r"Could not override '([^']+)'", str(error))
            if absent and (added := self._adding(absent[1])) != self:
                return added.compose()
            raise TrtflowError(_explained(error)) from None
        except RecursionError:
            raise TrtflowError("the config files' `defaults` lists form a circle.") from None
        is_chosen = "pipeline" in map(key_of, self.overrides)
        if (
            named
            and not is_chosen
            and pipeline_option(str(named)) != config.hydra.runtime.choices.pipeline
        ):
            return replace(self, overrides=(*self.overrides, _pipeline(named))).compose()
        return config, self

    def _adding(self, group: str) -> "Choices":
        added = (f"+{each}" if each.startswith(f"{group}=") else each for each in self.overrides)
        return replace(self, overrides=tuple(added))


def _explained(error: Exception) -> str:
    text = str(error).partition("Config search path")[0].strip() or str(error.__cause__)
    if re.search(r"Could not find 'hydra/(launcher|sweeper)", text):
        text += "\n  Launchers come with  pip install '.[ray]'  or  '.[slurm]', sweepers with '.[optuna]'"
    return re.sub(r"\n\n+", "\n", text)


def _pipeline(name: object) -> str:
    return f"pipeline={quote(pipeline_option(literal(str(name))))}"


def files_of(overrides: Sequence[str]) -> Files:
    flags = dict(word.partition("=")[::2] for word in overrides if is_flag(word))
    values = {key_of(word): word for word in overrides if not is_flag(word)}
    folders = [Path(flags.get("--config-path", "conf"))]
    if "--config-dir" in flags:
        folders.append(Path(flags["--config-dir"]))
    for flag in flags.keys() & {"--config-path", "--config-dir"}:
        if not Path(flags[flag]).expanduser().is_dir():
            raise TrtflowError(f"{flag}: there is no folder at {Path(flags[flag]).absolute()}")
    main, file = flags.get("--config-name", "trtflow"), None
    if "config" in values and (text := parse(values["config"]).value()):
        if "--config-name" in flags:
            raise TrtflowError(
                "config= and --config-name both name the main config. Give one, and list the other"
                " under its `defaults`."
            )
        main, file = CONFIG_FILE, Path(literal(text)).expanduser().absolute()
        folders.insert(0, file.parent)
    for stray in (folder / f"{main}.yml" for folder in folders):
        if stray.is_file() and not stray.with_suffix(".yaml").exists():
            raise TrtflowError(f"Hydra would not read {stray}. Name it {main}.yaml")
    present = (folder.expanduser().absolute() for folder in (*folders, shipped("conf")))
    return Files(
        tuple(dict.fromkeys(filter(Path.is_dir, present))), main, file, "experiment" in values
    )


def split(overrides: Sequence[str]) -> tuple[Choices, list[str]]:
    """The choices, and the overrides that set a value."""
    files, chosen, values = files_of(overrides), [], []
    for word in (word for word in overrides if not is_flag(word)):
        if key_of(word) == "pipeline" and (name := parse(word).value()):
            chosen.append(_pipeline(name))
            values.append(word)
        elif word.lstrip("+~").startswith(("hydra.", "hydra/")) or _names_a_group(word, files):
            chosen.append(word)
        else:
            values.append(word)
    return Choices(files, tuple(chosen)), values


def _names_a_group(word: str, files: Files) -> bool:
    """Beside a group `model`, `model=resnet` is its option, and `model=m.onnx` still the setting."""
    group, value = key_of(word).partition("@")[0], parse(word).value()
    options = files.options(group)
    if group in OWN_KEYS:
        is_bare_name = isinstance(value, str) and re.fullmatch(r"[\w-]+", value)
        is_misspelled = group in ("model", "data") and is_bare_name and not Path(value).exists()
        return str(value) in options or bool(options and is_misspelled)
    if options and value is None and not word.startswith("~"):
        raise TrtflowError(f"{word}: leave it out, or to drop a default choice:  '~{group}'")
    return bool(options) and not isinstance(value, dict)
