"""Handing variants to a Hydra launcher, and refusing a cluster set-up that would scatter them."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from trtflow.artifacts import Settings
from trtflow.entry.job import explain
from trtflow.entry.yaml_files import Tree
from trtflow.records.result import Failure
from trtflow.sources.mlflow_store import store_uri
from trtflow.sweeps.plugins import plugin_context
from trtflow.sweeps.task import Task, record_failure
from trtflow.system import secrets
from trtflow.system.errors import TrtflowError

_LOCAL_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "NTFS", "apfs")


def is_local(config: DictConfig) -> bool:
    """In place of Hydra's basic launcher, which runs jobs in turn, variants run side by side."""
    return str(config.hydra.launcher._target_).endswith(".BasicLauncher")


def check_cluster(config: DictConfig, settings: Settings, configs: Sequence[Tree]) -> None:
    if is_local(config):
        return
    launcher = config.hydra.launcher
    if secrets.reveal(given := _without_tracking(configs)) != given:
        raise TrtflowError(
            "this launcher would write a secret of the config to disk or send it to other nodes.\n"
            "  Have the stage read it from the nodes' environment instead."
        )
    if "Ray" in launcher._target_:
        address = launcher.ray.init.get("address") or os.environ.get("RAY_ADDRESS")
        remote = address not in (None, "local") or "AWS" in launcher._target_
    else:
        remote = not any(name in launcher._target_ for name in ("Local", "Joblib"))
    if not remote:
        return
    if settings.tracking.enabled and store_uri(settings.store).startswith(("sqlite", "file", "/")):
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


def launch(config: DictConfig, task: Task) -> None:
    """Returns once every variant of the task has a result."""
    problem = "the launcher gave no result."
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    jobs = [[f"+variant={number}"] for number in task.variants]
    with plugin_context(config, task.folder / ".launcher", task.folder) as (context, config):
        portable = replace(task, started=None, finished=None)
        launcher = Plugins.instance().instantiate_launcher(context, portable, config)
        # A launcher raises for the first node that is lost, and loses sight of the other jobs.
        try:
            for returned in launcher.launch(jobs, initial_job_idx=0):
                if isinstance(error := returned._return_value, BaseException):
                    problem = explain(error)
        except Exception as error:
            problem = explain(error).partition("\n")[0]
    for variant in task.variants.values():
        if variant.result(task.folder) is None:
            record_failure(task.folder, variant, Failure("process", problem, transient=True))
        if task.finished:
            task.finished(variant)
