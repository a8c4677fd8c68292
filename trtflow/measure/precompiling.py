"""Compiling an engine's kernels ahead of its first call, on several cores where that pays.

A kernel suits every engine of the same graph. So the variants of a sweep, a search's trials and
its winner, and runs with other ranges all compile each shape once.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, cast

import psutil

from trtflow.artifacts import Context, Engine, Shape
from trtflow.config.settings import Machine
from trtflow.measure.runners import load_options, open_engine
from trtflow.runtime import compiling, kernels
from trtflow.runtime.compiling import Compiler, Step
from trtflow.runtime.engine import TensorRTEngine
from trtflow.runtime.padding import Shapes
from trtflow.samples.cases import Cases
from trtflow.system.errors import TrtflowError
from trtflow.system.gpu import Gpu
from trtflow.system.timing_lock import TimingLock
from trtflow.system.worker import Worker, cores

_FEWEST_BYTES = 2**22  # a smaller plan compiles in less time than a worker takes to start
_BYTES_A_WORKER = 2**31  # on the host and on the GPU, besides the plan and its activations


class Compiled(NamedTuple):
    shipped: bytes | None
    """The kernels that `trtflow.load` needs."""
    with_checks: bytes | None
    """Those and the ones for validation's other shapes, if workers compiled any."""


@dataclass(frozen=True)
class _Steps:
    loaded: TensorRTEngine
    folder: Path
    graph: object

    def at(self, profile: int, shapes: Shapes | None, specialize: tuple[bool, ...]) -> Step:
        """Where a range has its opt makes no difference at given shapes."""
        held = self.loaded.native.profiles[profile]
        bounds = (held.at("min"), held.at("max")) if shapes is not None else held
        file = kernels.file_for(self.folder, (self.graph, bounds, shapes, specialize))
        return Step(file, profile, shapes, specialize)

    def usual(self, shapes: Shapes, profile: int | None = None) -> Step:
        profile = self.loaded.plan_profile(shapes, profile)
        is_one_shape = self.loaded.native.profiles[profile].is_one_shape
        return self.at(profile, shapes, (True,) if is_one_shape else (False, True))

    def first(self) -> Step:
        profile = self.loaded.native.profiles[0]
        if profile.is_one_shape:
            return self.usual(self._ordered(profile.at("opt")), 0)
        return self.at(0, None, (False,))

    def of_validation(self, cases: Cases) -> tuple[list[Step], list[Step]]:
        """At the corners of ranges, and between them."""
        ranged = [i for i, profile in enumerate(cases.profiles) if not profile.is_one_shape]
        corners = [each for each in cases.profiles.corners() if each.profile in ranged]
        between = [free for index in ranged for free, _ in cases.drawn_between(index)]
        return (
            [self.usual(self._ordered(each.shapes), each.profile) for each in corners],
            [self.at(c.profile, self._ordered(c.shapes), (False,)) for c in between],
        )

    def _ordered(self, shapes: Mapping[str, Shape]) -> Shapes:
        return tuple(shapes[tensor.name] for tensor in self.loaded.inputs)


def compile_kernels(
    engine: Engine, graph: object, cases: Cases, machine: Machine, device: Gpu, context: Context
) -> Compiled:
    """Engines with the same key for their `graph` share kernels."""
    shared = None if engine.manifest.sealed else machine.kernel_cache
    folder = shared or context.cache.new_folder()
    folder.mkdir(parents=True, exist_ok=True)
    machine = replace(machine, kernel_cache=False)
    with open_engine(engine, machine) as opened:
        context.progress("compiling")
        loaded = cast(TensorRTEngine, opened)
        steps = _Steps(loaded, folder, graph)
        first, (corners, between) = steps.first(), steps.of_validation(cases)
        own = loaded.kernels() if loaded.native.was_given_kernels else None
        usual = [] if own else [steps.usual(shapes) for shapes in loaded.usual_shapes]
        if usual == [first] and len(loaded.native.profiles) == 1:  # there is nothing to merge
            return Compiled(Compiler(loaded, first).first or None, None)

        # Only workers take the shapes between the corners: the model may refuse one, and fault.
        theirs = [*between, *reversed(corners), *reversed(usual)]
        most = most_workers(
            engine.bytes, loaded.native.activation_bytes, device.memory, context.timing_lock
        )
        with _workers(most, engine.path, machine, first, theirs) as has_workers:
            compiler = Compiler(loaded, first)
            compiler.take_free([*usual, *corners] if has_workers else usual)
        needed = {step: compiler.kernels(step) for step in (first, *usual)}
        compiler.finish()

        loaded.add_kernels([own] if own else needed.values())
        loaded.prepare(callers=1)
        shipped = loaded.kernels()
        others = [step for step in (*corners, *between) if shared and step not in needed]
        checks = list(filter(None, map(compiling.finished, others)))
        loaded.add_kernels(checks)
        return Compiled(shipped, loaded.kernels() if checks else None)


@contextmanager
def _workers(
    most: int, path: Path, machine: Machine, first: Step, steps: Sequence[Step]
) -> Iterator[bool]:
    """They take those steps that are free, and the block ends when they have.

    They are processes, since TensorRT-RTX 1.6 compiles a profile under Python's lock.
    """
    missing = {step.file for step in steps if not step.file.exists()} - {first.file}
    count = min(len(missing), most) if len(missing) > 1 else 0
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker()) for _ in range(count)]
        for worker in workers:
            worker.send(
                f"{compiling.__name__}.take_share", path, load_options(machine), first, steps
            )
        yield bool(workers)
        for worker in workers:
            with suppress(TrtflowError):  # others may be using the GPU; this process then compiles
                worker.wait()
            worker.kill()  # each takes half a second to end, which they now do together


def most_workers(
    plan_bytes: int, activation_bytes: int, gpu_bytes: int, sweep: TimingLock | None
) -> int:
    """The variants of a sweep that are at work share the cores and the memory evenly."""
    if plan_bytes < _FEWEST_BYTES:
        return 0
    variants = max(sweep.count_working(), 1) if sweep else 1
    memory = min(gpu_bytes, psutil.virtual_memory().available) // 2 // variants
    each = _BYTES_A_WORKER + 2 * (plan_bytes + activation_bytes)  # a corner takes two contexts
    return max(min(cores() // variants - 1, memory // each), 0)
