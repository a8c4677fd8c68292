"""Running one variant, in whatever process and on whatever node a launcher has put it."""

import contextlib
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trtflow.entry.arguments import as_typed
from trtflow.entry.job import Job, execute, explain
from trtflow.flow.hooks import Hook
from trtflow.records.manifest import engines_in, set_aside
from trtflow.records.result import Failure, Result
from trtflow.sweeps.variants import KEY_VARIABLES, Variant, set_among, unset_among
from trtflow.system import gpu, worker
from trtflow.system.errors import TrtflowError, listed
from trtflow.system.timing_lock import TimingLock
from trtflow.tracking.destination import RUN_FILE


@dataclass
class Task:
    """Hydra's task function. Each job's only override is `+variant=NUMBER`."""

    folder: Path
    directory: Path
    variants: Mapping[int, Variant]
    gpus: tuple[gpu.Gpu, ...] | None = None
    """Known only for this machine."""
    started: Callable[[Variant, str], None] | None = field(default=None, compare=False)
    finished: Callable[[Variant], None] | None = field(default=None, compare=False)
    deadline: float | None = None
    keys: tuple[str, ...] = field(default_factory=lambda: set_among(KEY_VARIABLES))
    """The variables that encrypt the engines, where the sweep was started."""

    def __call__(self, config: Any) -> None:
        if not self.folder.exists():
            raise TrtflowError(
                f"this node can't see {self.folder}. Put output_dir on a shared disk."
            )
        if lacking := unset_among(self.keys):
            raise TrtflowError(
                f"this node lacks {listed(lacking)}, and would not encrypt its engines."
                " Set it there, or give encryption.key_file."
            )
        with worker.Worker() as own:  # a launcher would lose all its jobs to one that crashes
            self.run_in(own, self.variants[config.variant], None)

    def run_in(self, own: worker.Worker, variant: Variant, device: int | None) -> bool:
        """Whether the worker is fit for another variant."""

        def progress(stage: str) -> None:
            if self.started:
                self.started(variant, stage)

        progress("starting")
        typed = tuple(map(as_typed, variant.overrides))  # here, where Hydra is imported already
        arguments = (self.folder, self.directory, variant, typed, self.gpus, device)
        try:
            fit = own.call(f"{__name__}.run_variant", *arguments, progress=progress)
        except TrtflowError as error:
            if own.killed:
                return False
            record_failure(self.folder, variant, Failure("process", str(error), transient=True))
            fit = False
        if self.finished:
            self.finished(variant)
        return bool(fit)


class _Reporter(Hook):
    def stage_started(self, name: str) -> None:
        worker.report(name)


def prepare() -> None:
    """A worker's first call, which has it import this module."""


def run_variant(
    sweep: Path,
    directory: Path,
    variant: Variant,
    typed: tuple[str, ...],
    gpus: tuple[gpu.Gpu, ...] | None,
    device: int | None,
) -> bool:
    """Whether this process is fit for another variant."""
    if gpus is not None:
        gpu.assume(gpus)
    folder = variant.folder(sweep)
    for leftover in folder.glob("*"):  # of an attempt that was cut short
        if leftover.name != RUN_FILE:
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    folder.mkdir(exist_ok=True)
    config = variant.config if device is None else variant.config | {"device": device}
    with contextlib.chdir(directory):
        try:
            job = replace(Job.of(config, ()), overrides=typed)
            result = execute(job, folder, [_Reporter()], TimingLock(str(sweep)))
        except (TrtflowError, OSError) as error:
            record_failure(sweep, variant, Failure("settings", explain(error), transient=True))
            return False
    # A fault on the GPU spoils its context for good.
    return not (result.error and result.engine and gpu.all_gpus())


def record_failure(sweep: Path, variant: Variant, failure: Failure) -> None:
    """For a variant that could not leave a result of its own."""
    folder = variant.folder(sweep)
    for engine in engines_in(folder):
        set_aside(engine)
    overrides = tuple(map(as_typed, variant.overrides))
    Result(
        folder, "failed", failure, started=time.time(), overrides=overrides, config=variant.config
    ).write()
