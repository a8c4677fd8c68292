"""What the framework offers a stage that asks for it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from trtflow.flow.cache import Cache
from trtflow.flow.digest import digest
from trtflow.flow.hooks import Hook
from trtflow.flow.quiet import Quiet

T = TypeVar("T")


@dataclass
class Context:
    """A run's folder, cache and channels to the user. Annotate a parameter with it to get it."""

    folder: Path
    cache: Cache
    hooks: Sequence[Hook] = ()
    quiet: Quiet | None = None
    on_first_miss: Callable[[], None] = lambda: None
    warnings: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    cache_hits: list[bool] = field(default_factory=list)
    _memory: dict[object, Any] = field(default_factory=dict)

    def cached(self, key: object, make: Callable[[Path], T]) -> T:
        """`make(folder)`, or what it gave before. `key` holds everything that it depends on."""
        name = digest((getattr(make, "__func__", make), key))
        if not self.cache.has(name):
            self.once("first miss", self.on_first_miss)
        value, hit = self.cache.get_or_make(name, make)
        self.cache_hits.append(hit)
        return value

    def once(self, key: object, make: Callable[[], T]) -> T:
        """`make()`, computed once in this run, whichever stage asks first."""
        if key not in self._memory:
            self._memory[key] = make()
        return self._memory[key]

    def alone(self) -> AbstractContextManager[None]:
        """Around a timing: the sweep's other variants on this machine pause."""
        return self.quiet.alone() if self.quiet else nullcontext()

    def progress(self, text: str) -> None:
        for hook in self.hooks:
            hook.progress(text)

    def warn(self, text: str) -> None:
        """Put a warning in the summary and in result.json."""
        self.warnings.append(text)

    def log_metric(self, name: str, value: float) -> None:
        """Put a number in result.json and in MLflow."""
        self.metrics[name] = float(value)
