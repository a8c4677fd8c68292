"""`trtflow.run`."""

from collections.abc import Iterable
from pathlib import Path

from trtflow.entry.arguments import prepare
from trtflow.entry.compose import compose
from trtflow.entry.job import Job, execute, new_folder
from trtflow.flow.errors import TrtflowError
from trtflow.flow.hooks import Hook
from trtflow.result import Result, RunFailed
from trtflow.tracking.hook import MLflowHook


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
    job = Job.of(compose(arguments.overrides), arguments.overrides)
    if job.settings.resume:
        raise TrtflowError("to resume, call trtflow.sweep.")
    return run_job(job, new_folder(job.settings.output_dir), quiet=quiet, hooks=hooks)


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
