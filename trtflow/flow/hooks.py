"""How side effects, such as the progress display and MLflow, follow a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class StageRecord:
    name: str
    status: Literal["done", "cached", "skipped", "failed"]
    seconds: float
    reason: str | None = None


class Hook:
    """Override what you need."""

    def run_started(self, folder: Path, config: Mapping[str, Any]) -> None: ...

    def stage_started(self, name: str) -> None: ...

    def progress(self, text: str) -> None: ...

    def stage_finished(self, record: StageRecord) -> None: ...

    def run_finished(self, folder: Path) -> None:
        """Called once result.json is on disk, after a failure too."""
