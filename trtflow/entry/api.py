"""`trtflow.run`."""

from collections.abc import Iterable
from pathlib import Path

from hydra.types import RunMode

from trtflow.entry.arguments import prepare
from trtflow.entry.compose import Composer
from trtflow.entry.folders import exclusively, new_folder
from trtflow.entry.job import Job, execute
from trtflow.flow.hooks import Hook
from trtflow.records.result import Result, RunFailed
from trtflow.system.errors import TrtflowError
from trtflow.tracking.hook import MLflowHook


class IsSweep(TrtflowError):
    """The config asks for a sweep."""


def run(
    overrides: Iterable[str] = (), *, quiet: bool = False, hooks: Iterable[Hook] = ()
) -> Result:
    """Run a pipeline, with the overrides of the command line.

    Raises `RunFailed`, which carries the result, if it fails; and `TrtflowError`, before anything
    runs, if the settings are wrong.
    """
    arguments = prepare(overrides)
    if arguments.flags:
        raise TrtflowError("trtflow.run takes no flags. For -m, call trtflow.sweep.")
    composer = Composer()
    if composer.hydra(arguments.overrides).mode == RunMode.MULTIRUN:
        raise IsSweep("this config sets hydra.mode=MULTIRUN. Call trtflow.sweep.")
    composed = composer(arguments.overrides)
    job = Job.of(composed.tree, arguments.overrides)
    if job.settings.resume:
        raise TrtflowError("to resume, call trtflow.sweep.")
    folder = new_folder(composed.folder("run"), job.settings)
    with exclusively(folder), composed.environment():
        return run_job(job, folder, quiet=quiet, hooks=hooks)


def run_job(job: Job, folder: Path, *, quiet: bool, hooks: Iterable[Hook] = ()) -> Result:
    attached = list(hooks)
    if job.settings.tracking.enabled:
        attached.insert(0, MLflowHook(job.settings))
    if not quiet:
        from trtflow.report.progress import TerminalHook

        attached.append(TerminalHook())
    result = execute(job, folder, attached)
    if result.error and result.error.interrupted:
        raise KeyboardInterrupt
    if result.error:
        raise RunFailed(result)
    return result
