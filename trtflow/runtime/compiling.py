"""Compiling an engine's kernels in steps, which several processes share out among themselves.

Each step leaves its profile's kernels in a file. Whoever holds that file's lock compiles it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from filelock import FileLock, Timeout

from trtflow.runtime import cuda, kernels
from trtflow.runtime.engine import TensorRTEngine
from trtflow.runtime.loading import load
from trtflow.runtime.padding import Shapes
from trtflow.runtime.slot import Slot
from trtflow.system.errors import TrtflowError


class Step(NamedTuple):
    file: Path
    profile: int
    shapes: Shapes | None
    """None for the kernels that a range needs before it has any shapes."""
    specialize: tuple[bool, ...]
    """False for the general kernels at these shapes, and True for their own."""


class Compiler:
    """TensorRT compiles the first profile with every context, so that is the `first` step."""

    def __init__(self, engine: TensorRTEngine, first: Step) -> None:
        self._native, self._device = engine.native, cuda.device(engine.device)
        self.first = b""
        self.first = self.kernels(first)

    def kernels(self, step: Step) -> bytes:
        with _lock(step, wait=True):
            return kernels.read(step.file) or self._compile(step)

    def take_free(self, steps: Sequence[Step]) -> None:
        """Compile those that nobody has begun. One that fails does so again where it is needed."""
        for step in steps:
            with suppress(Timeout, TrtflowError), _lock(step, wait=False):
                if not step.file.exists():
                    self._compile(step)

    def _compile(self, step: Step) -> bytes:
        with self._device, ExitStack() as stack:
            if self.first:
                self._native.forget_kernels()
                self._native.load_kernels(self.first)
            slots = [
                stack.enter_context(closing(Slot(self._native, self._device, 0, specialize=own)))
                for own in step.specialize
            ]
            if step.profile:  # the first profile's own steps must keep what its contexts began
                self._native.forget_kernels()
            for slot in slots if step.shapes is not None else ():
                slot.use_profile(step.profile)
                slot.bind(step.shapes or ())
                slot.rehearse()
            compiled = self._native.kernels() or b""
        kernels.write(step.file, compiled)
        return compiled

    def finish(self) -> None:
        """Leave the engine with no kernels."""
        with self._device:
            self._native.forget_kernels()


def finished(step: Step) -> bytes | None:
    """Its kernels, unless nobody has begun it."""
    with _lock(step, wait=True):
        return kernels.read(step.file)


@contextmanager
def _lock(step: Step, *, wait: bool) -> Iterator[None]:
    path = step.file.with_name(f".{step.file.stem}.lock")
    with FileLock(path).acquire(blocking=wait, poll_interval=0.01):
        try:
            yield
        finally:
            with suppress(OSError):  # at worst, two processes then compile the same step
                path.unlink()


def take_share(path: Path, options: dict[str, Any], first: Step, steps: Sequence[Step]) -> None:
    """In a worker. `options` are those of `load`."""
    Compiler(cast(TensorRTEngine, load(path, **options)), first).take_free(steps)
