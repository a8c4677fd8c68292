"""What the framework offers a stage that asks for it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from trtflow.flow.cache import Cache
from trtflow.flow.digest import digest
from trtflow.flow.hooks import Hook
from trtflow.system import files
from trtflow.system.errors import TransientError
from trtflow.system.extras import ExtrasWorker
from trtflow.system.timing_lock import TimingLock

T = TypeVar("T")
DataPart = Literal["all", "search", "holdout"]


@dataclass
class Context:
    """A run's folder, cache and channels to the user. Annotate a parameter with it to get it."""

    folder: Path
    cache: Cache
    hooks: Sequence[Hook] = ()
    timing_lock: TimingLock | None = None
    on_first_miss: Callable[[], None] = lambda: None
    data_part: DataPart = "all"
    """Tuning's trials see the "search" samples; its winner is validated on the "holdout" ones."""
    has_user_code: bool = True
    """Whether a stage or the backend is not built in."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    cache_hits: list[bool] = field(default_factory=list)
    named_by: Callable[[object, "Context"], object] = lambda item, context: None
    """For a cached stage's key: the content that a path or an artifact only names."""
    on_finish: list[Callable[[], None]] = field(default_factory=list)
    """Called once result.json is written, and before the run is recorded."""
    spare_work: Iterator[None] = field(default_factory=lambda: iter(()))
    """Later stages' head starts, for a stage that waits for another process."""
    _memory: dict[object, Any] = field(default_factory=dict)
    _watched: dict[Path, files.Watched] = field(default_factory=dict)

    def cached(
        self,
        key: object,
        make: Callable[[Path], T],
        *,
        given: Sequence[object] = (),
        reads: Iterable[Path] | None = None,
    ) -> T:
        """`make(folder)`, or what it gave before. `key` holds everything that it depends on.

        `given` are things that it may pass on. `reads` narrows the watched files that it rests on.
        """
        name = digest((getattr(make, "__func__", make), key))
        if not self.cache.has(name):
            self.once("first miss", self.on_first_miss)
        value, hit = self.cache.get_or_make(name, lambda f: self._made(make, f, reads), given)
        if hit:
            self._require_unchanged(reads)
        self.cache_hits.append(hit)
        return value

    def uncached(self, make: Callable[[Path], T]) -> T:
        """`make(folder)`, for a result that no key could cover."""
        self.cache_hits.append(False)
        return self._made(make, self.cache.new_folder(), None)

    def _made(self, make: Callable[[Path], T], folder: Path, reads: Iterable[Path] | None) -> T:
        try:
            return make(folder)
        finally:  # a file that changed is also the better reason for a failure
            self._require_unchanged(reads)

    def watch(self, paths: Iterable[Path]) -> None:
        """Call this before hashing the user's files: the run then stops if one of them changes."""
        for path in paths:
            if path not in self._watched:
                self._watched[path] = files.Watched(path)

    def _require_unchanged(self, paths: Iterable[Path] | None) -> None:
        for path in list(self._watched) if paths is None else paths:
            if path in self._watched and self._watched[path].has_changed():
                raise TransientError(f"{path} changed while this run was reading it. Run it again.")

    def once(self, key: object, make: Callable[[], T]) -> T:
        """`make()`, computed once in this run, whichever stage asks first."""
        if key not in self._memory:
            self._memory[key] = make()
        return self._memory[key]

    def take(self, key: object, make: Callable[[], T]) -> T:
        """As `once`, for its last use: the run no longer holds it."""
        return self._memory.pop(key) if key in self._memory else make()

    def forget(self) -> None:
        """As the run ends. What it holds refers back to it, and would wait for the garbage collector."""
        self._memory.clear()
        self.spare_work = iter(())

    @property
    def extras(self) -> ExtrasWorker:
        """The run's process for PyTorch and the processors of transformers."""
        return self.once("extras", lambda: ExtrasWorker(self.progress))

    def alone(self) -> AbstractContextManager[None]:
        """Around a timing: the sweep's other variants on this machine pause."""
        return self.timing_lock.alone() if self.timing_lock else nullcontext()

    def progress(self, text: str) -> None:
        for hook in self.hooks:
            hook.progress(text)

    def warn(self, text: str) -> None:
        """Put a warning in the summary and in result.json."""
        self.warnings.append(text)

    def note(self, text: str) -> None:
        """Say in the summary and in result.json what the run chose for the user."""
        if text not in self.notes:
            self.notes.append(text)

    def log_metric(self, name: str, value: float) -> None:
        """Put a number in result.json and in MLflow."""
        self.metrics[name] = float(value)
