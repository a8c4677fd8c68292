"""Running a set of variants in one folder, as the children of one MLflow run."""

from collections.abc import Callable, Sequence
from pathlib import Path

from trtflow.artifacts import Settings
from trtflow.entry.compose import compose
from trtflow.entry.job import Job
from trtflow.flow.errors import TrtflowError
from trtflow.result import FILE, Failure
from trtflow.sweeps import launching
from trtflow.sweeps.task import Task, record_failure
from trtflow.sweeps.variants import Variant
from trtflow.tracking import tracker
from trtflow.tracking.destination import Destination


def variant_of(number: int, name: str, overrides: Sequence[str]) -> tuple[Variant, Settings | None]:
    """A variant with wrong settings is kept, as one that will fail."""
    try:
        job = Job.of(compose(overrides), overrides)
    except TrtflowError as error:
        return Variant(number, name, tuple(overrides), {}, str(error)), None
    return Variant(number, name, tuple(overrides), job.config), job.settings


class Batch:
    def __init__(
        self,
        folder: Path,
        settings: Settings,
        overrides: Sequence[str],
        started: Callable[[Variant, str], None],
        finished: Callable[[Variant], None],
    ) -> None:
        self.folder, self._settings = folder, settings
        self._started, self._finished = started, finished
        self._launcher = launching.launcher_config(overrides)
        self._pinned = settings.device != 0 or any(o.startswith("device=") for o in overrides)
        self.to = Destination.of(settings) if settings.tracking.enabled else None

    def run(self, variants: Sequence[Variant], deadline: float | None = None) -> None:
        """Run those that have no result yet, or one that an accident cut short."""
        launching.check_cluster(self._launcher, self._settings, [each.config for each in variants])
        missing = {}
        for variant in variants:
            if variant.problem:
                record_failure(self.folder, variant, Failure("settings", variant.problem))
            result = variant.result(self.folder)
            if result is None or (result.error and result.error.transient):
                if result:
                    (result.folder / FILE).unlink()
                missing[variant.number] = variant
            elif result.mlflow:
                self._finished(variant)
            else:
                self._record(variant)
        if missing:
            task = Task(
                self.folder, Path.cwd(), missing, None, 0, self._started, self._record, deadline
            )
            launching.launch(self._launcher, task, self._settings, self._pinned)

    def _record(self, variant: Variant) -> None:
        if self.to:
            tracker.record_child(
                self.to,
                self.folder,
                variant.folder(self.folder),
                variant.name,
            )
        self._finished(variant)
