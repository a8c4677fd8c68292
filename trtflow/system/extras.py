"""The libraries of the `torch` extra, and the process in which a run uses them.

They take seconds to import and gigabytes to run, so they stay out of the run's own process.
"""

import importlib.util
import weakref
from collections.abc import Callable
from typing import Any

from trtflow.system.errors import TrtflowError
from trtflow.system.worker import Crashed, Worker

INSTALL = "pip install 'trtflow[torch]'  or in a clone:  pip install '.[torch]'"
LIBRARIES = (
    "torch torchvision transformers sentence-transformers timm tokenizers pillow soundfile soxr"
)


def require(module: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise TrtflowError(f"{purpose} needs {module}, which is not installed.\n  {INSTALL}")


class ExtrasWorker:
    """Starts at its first call, and again after `stop`."""

    def __init__(self, progress: Callable[[str], None]) -> None:
        self._progress = progress
        self._worker: Worker | None = None

    def call(self, name: str, *arguments: object) -> Any:
        """`name` is a function's, from inside the package."""
        if self._worker is None:
            self._worker = Worker(TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_PROGRESS_BARS="1")
            self._stop = weakref.finalize(self, self._worker.stop)
        try:
            return self._worker.call(f"trtflow.{name}", *arguments, progress=self._progress)
        except Crashed as error:
            self.stop()
            raise type(error)(f"the process that reads the model and its data {error}") from None

    def stop(self) -> None:
        if self._worker:
            self._stop()
            self._worker = None
