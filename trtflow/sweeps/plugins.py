"""Hydra's launcher and sweeper plugins, given what they need of an application."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, flag_override

from trtflow.entry.arguments import prepare, quote, spell_value
from trtflow.entry.hydra_files import initialize, own_hydra
from trtflow.system import secrets
from trtflow.system.errors import TrtflowError, describe


@contextmanager
def plugin_context(
    config: DictConfig, sweep_dir: Path, folder: Path
) -> Iterator[tuple[HydraContext, DictConfig]]:
    """A launcher composes each job's config again. Here that is from no file, and holds only
    the job's own overrides, since the variant's real config does not come from the launcher."""
    config = copy.deepcopy(config)
    variables: Any = OmegaConf.to_container(config.hydra.job.env_set, resolve=True)
    with own_hydra(), flag_override(config.hydra, "readonly", False):
        initialize()
        config.hydra.job.config_name = None
        config.hydra.sweep.dir = str(sweep_dir).replace("${", "\\${")
        config.hydra.overrides.hydra = [
            f"hydra.sweep.dir={quote(str(folder / '.launcher'))}",
            f"++hydra.job.env_set={spell_value(variables)}",
            "hydra.output_subdir=null",
            "hydra.job.chdir=false",
            "hydra/job_logging=none",
            "hydra/hydra_logging=none",
        ]
        callbacks: Any = Callback()
        yield HydraContext(GlobalHydra.instance().config_loader(), callbacks), config


def has_sweeper(hydras: DictConfig) -> bool:
    return not str(hydras.sweeper._target_).endswith(".BasicSweeper")


def sweeper_params(hydras: DictConfig) -> tuple[str, ...]:
    """`hydra.sweeper.params`, as overrides."""
    params: Any = OmegaConf.to_container(hydras.sweeper.get("params") or OmegaConf.create())
    words = (f"{k}={v if isinstance(v, str) else spell_value(v)}" for k, v in params.items())
    return prepare(words, multirun=True).overrides


def run_sweeper(
    config: DictConfig, swept: Sequence[str], folder: Path, objective: Callable[[list[str]], float]
) -> None:
    """The sweeper chooses values for the `swept` overrides, and `objective` tries each choice."""

    def task(_: DictConfig) -> float:
        return objective([each.lstrip("+") for each in HydraConfig.get().overrides.task])

    with plugin_context(config, folder, folder) as (context, config):
        with flag_override(config.hydra, ["readonly", "struct"], False):
            # `objective` hands each variant to the launcher that the user chose.
            config.hydra.launcher = hydra.compose(return_hydra_config=True).hydra.launcher
            if config.hydra.sweeper.get("params"):
                config.hydra.sweeper.params = {}
        try:
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=task, config=config
            )
            sweeper.sweep([f"++{word}" for word in swept])
        except Exception as error:
            raise TrtflowError(f"the sweeper failed: {secrets.scrub(describe(error))}") from None
