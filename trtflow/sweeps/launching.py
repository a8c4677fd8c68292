"""Handing variants to a Hydra launcher, and refusing a cluster set-up that would scatter them."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from trtflow.artifacts import Settings
from trtflow.backends import gpu
from trtflow.entry.compose import hydra_config, loader, untouched_hydra
from trtflow.entry.job import explain
from trtflow.entry.pipelines import Tree
from trtflow.flow import secrets
from trtflow.flow.errors import TrtflowError
from trtflow.lookup import store_of
from trtflow.result import Failure
from trtflow.sweeps import local
from trtflow.sweeps.task import Task, record_failure

_LOCAL_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "NTFS", "apfs")


def launcher_config(overrides: Sequence[str]) -> DictConfig:
    try:
        return hydra_config(tuple(o for o in overrides if o.lstrip("+~").startswith("hydra")))
    except TrtflowError as error:
        raise TrtflowError(
            f"{error}\n  Launchers come with the extras:  pip install '.[ray]'  or  '.[slurm]'"
        ) from None


def check_cluster(config: DictConfig, settings: Settings, configs: Sequence[Tree]) -> None:
    launcher = config.hydra.launcher
    if "ParallelLauncher" in launcher._target_:
        return
    if secrets.reveal(given := _without_tracking(configs)) != given:
        raise TrtflowError(
            "this launcher would write a secret of the config to disk or send it to other nodes.\n"
            "  Have the stage read it from the nodes' environment instead."
        )
    if "Ray" in launcher._target_:
        address = launcher.ray.init.get("address") or os.environ.get("RAY_ADDRESS")
        remote = address not in (None, "local") or "AWS" in launcher._target_
    else:
        remote = not any(name in launcher._target_ for name in ("Local", "Joblib", "Basic"))
    if not remote:
        return
    if settings.tracking.enabled and store_of(settings).startswith(("sqlite", "file", "/")):
        raise TrtflowError(
            "nodes can't share an SQLite store.\n  Use a server:  tracking.uri=http://HOST:5000"
        )
    disk = _disk_type(settings.output_dir)
    if disk in _LOCAL_DISKS and not settings.shared_disk:
        raise TrtflowError(
            f"{settings.output_dir.absolute()} is on this machine's own disk ({disk}), so each node"
            " would keep its own runs.\n  Put output_dir on a shared one; if the nodes do mount"
            " this one at the same path, say so:  shared_disk=true"
        )


def _without_tracking(configs: Sequence[Tree]) -> list[Tree]:
    """Only the process that started the sweep talks to MLflow."""
    return [{key: value for key, value in each.items() if key != "tracking"} for each in configs]


def _disk_type(path: Path) -> str:
    import psutil

    mounts = [
        m for m in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(m.mountpoint)
    ]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def launch(config: DictConfig, task: Task, settings: Settings, pinned: bool) -> None:
    """Returns once every variant of the task has a result, or its deadline has passed."""
    variants = list(task.variants.values())
    here = "ParallelLauncher" in config.hydra.launcher._target_
    config = copy.deepcopy(config)
    with open_dict(config):
        config.hydra.sweep.dir = str(task.folder / ".launcher").replace("${", "\\${")
        if here:
            on_gpu = any(variant.config["backend"] == "tensorrt" for variant in variants)
            gpus = gpu.all_gpus() if on_gpu else ()
            task = replace(task, gpus=gpus if on_gpu else None, spread=0 if pinned else len(gpus))
            config.hydra.launcher.n_jobs = settings.jobs or local.default_jobs(variants, gpus)
    finished, problem = task.finished, "the launcher gave no result."
    if not here:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        task = replace(task, started=None, finished=None)
    with untouched_hydra():
        context = HydraContext(loader(), Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
        jobs = [[f"+variant={variant.number}"] for variant in variants]
        if here:
            launcher.launch(jobs, initial_job_idx=0)
            return
        # A launcher raises for the first node that is lost, and loses sight of the other jobs.
        try:
            for returned in launcher.launch(jobs, initial_job_idx=0):
                if isinstance(error := returned._return_value, BaseException):
                    problem = explain(error)
        except Exception as error:
            problem = explain(error).partition("\n")[0]
    for variant in variants:
        if variant.result(task.folder) is None:
            record_failure(task.folder, variant, Failure("process", problem, transient=True))
        if finished:
            finished(variant)
