"""Running a set of variants in one folder, as the children of one MLflow run."""

from collections.abc import Callable, Sequence
from pathlib import Path

from omegaconf import DictConfig

from trtflow.artifacts import Settings
from trtflow.entry.arguments import first_values, key_of, literal, parse
from trtflow.entry.compose import Composed, Composer
from trtflow.entry.job import Job
from trtflow.records.result import FILE, Failure
from trtflow.sweeps import launching, local
from trtflow.sweeps.task import Task, record_failure
from trtflow.sweeps.variants import Variant
from trtflow.system.errors import TrtflowError
from trtflow.tracking import tracker
from trtflow.tracking.destination import Destination


def variant_of(
    number: int, name: str, overrides: Sequence[str], composer: Composer
) -> tuple[Variant, Settings | None]:
    """A variant with wrong settings is kept, as one that will fail."""
    try:
        job = Job.of(composer(overrides).tree, overrides)
    except TrtflowError as error:
        return Variant(number, name, tuple(overrides), {}, str(error)), None
    return Variant(number, name, tuple(overrides), job.config), job.settings


def composed_again(overrides: Sequence[str]) -> Composed:
    """For Hydra's own settings. The variants have their configs, so a `config=` file may be gone."""
    words = [
        word
        for word in first_values(overrides)
        if key_of(word) != "config" or Path(literal(str(parse(word).value()))).expanduser().exists()
    ]
    return Composer().unchecked(words)


class Batch:
    def __init__(
        self,
        folder: Path,
        settings: Settings,
        overrides: Sequence[str],
        launcher: DictConfig,
        started: Callable[[Variant, str], None],
        finished: Callable[[Variant], None],
    ) -> None:
        self.folder, self._settings = folder, settings
        self._started, self._finished = started, finished
        self.launcher = launcher
        self._pinned = settings.device != 0 or any(o.startswith("device=") for o in overrides)
        self.to = Destination.of(settings) if settings.tracking.enabled else None

    def run(self, variants: Sequence[Variant], deadline: float | None = None) -> None:
        """Run those that have no result yet, or whose failure was transient."""
        launching.check_cluster(self.launcher, self._settings, [each.config for each in variants])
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
                self.folder, Path.cwd(), missing, None, self._started, self._record, deadline
            )
            if launching.is_local(self.launcher):
                local.run(task, self._settings.jobs, spreads=not self._pinned)
            else:
                launching.launch(self.launcher, task)

    def _record(self, variant: Variant) -> None:
        if self.to:
            tracker.record_child(
                self.to,
                self.folder,
                variant.folder(self.folder),
                variant.name,
            )
        self._finished(variant)
