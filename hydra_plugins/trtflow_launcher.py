"""Hydra finds launchers only in this namespace. It imports this for every app, so it is light."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


class ParallelLauncher(Launcher):
    """Runs jobs in worker processes on this machine; `hydra/launcher=parallel`."""

    def __init__(self, n_jobs: int = 1) -> None:
        self.n_jobs = n_jobs

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.task_function = task_function

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        from trtflow.sweeps.local import launch

        return launch(self.task_function, job_overrides, self.n_jobs)
