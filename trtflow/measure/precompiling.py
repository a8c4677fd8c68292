"""Compiling an engine's kernels ahead of its first call, on several cores where that pays."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple, cast

import psutil

from trtflow.artifacts import Context, Engine, Shape
from trtflow.config.settings import Machine
from trtflow.measure.runners import open_engine
from trtflow.runtime.engine import TensorRTEngine
from trtflow.runtime.padding import Shapes
from trtflow.samples.cases import Cases
from trtflow.system.errors import OutOfResources, TrtflowError
from trtflow.system.gpu import Gpu
from trtflow.system.worker import Worker, cores

_FEWEST_BYTES = 2**22  # a smaller plan compiles in less time than a worker takes to start
_BYTES_A_WORKER = 2**31  # on the host and on the GPU, besides the plan


class _Checked(NamedTuple):
    """Shapes at which validation runs a range. It also gives a corner kernels of its own."""

    profile: int
    shapes: dict[str, Shape]
    is_corner: bool


def compile_kernels(
    engine: Engine, cases: Cases, machine: Machine, device: Gpu, context: Context
) -> bytes | None:
    """Those that ship with the engine. Spare cores compile validation's into the machine's cache.

    Workers are processes, since TensorRT-RTX 1.6 compiles a profile under Python's lock.
    """
    checked = _checked(cases)
    sizes = engine.manifest.batching.sizes if engine.manifest.batching else ()
    count = min(max(len(sizes), len(engine.profiles)) + len(checked), _most_workers(engine, device))
    # A sweep's variants keep the cores busy as it is.
    if count < 2 or engine.bytes < _FEWEST_BYTES or context.timing_lock:
        count = 0
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker()) for _ in range(count)]
        for worker in workers:
            worker.send(f"{__name__}.start", machine.device)
        loaded = cast(TensorRTEngine, stack.enter_context(open_engine(engine, machine)))
        context.progress("compiling")
        loaded.context("user_managed").close()  # compiles the first profile, as any context does
        jobs = [*loaded.usual_shapes, *checked]
        arguments = (f"{__name__}.compile_share", engine, machine, loaded.kernels())

        def share(index: int) -> tuple[bytes | None, bytes | None]:
            with suppress(
                OutOfResources
            ):  # others may be using the GPU; this process then compiles
                return cast(tuple, workers[index].call(*arguments, jobs[index::count]))
            return None, None

        pool = ThreadPoolExecutor(max(count, 1))
        stack.callback(pool.shutdown, wait=False)  # the workers end next, and so its threads
        compiled = list(pool.map(share, range(count)))
        for worker in workers:
            worker.kill()  # each takes half a second to end, which they now do together
        for usual, _ in compiled:
            loaded.add_kernels(usual)
        loaded.prepare(callers=1)
        shipped = loaded.kernels()
        for _, every in compiled:
            loaded.add_kernels(every)
        return shipped


def _checked(cases: Cases) -> list[_Checked]:
    corners = [_Checked(each.profile, each.shapes, True) for each in cases.profiles.corners()]
    between = [_Checked(case.profile, case.shapes, False) for case in cases.between()]
    return [each for each in corners + between if not cases.profiles[each.profile].is_one_shape]


def _most_workers(engine: Engine, device: Gpu) -> int:
    memory = min(device.memory, psutil.virtual_memory().available) // 2
    return max(min(cores() - 1, memory // (_BYTES_A_WORKER + 2 * engine.bytes)), 1)


def start(device: int) -> None:
    """In a worker, while its parent compiles the first profile."""
    from trtflow.backends.tensorrt import library
    from trtflow.runtime import cuda

    cuda.device(device)
    library.load("rtx")


def compile_share(
    engine: Engine, machine: Machine, known: bytes | None, jobs: Sequence[Shapes | _Checked]
) -> tuple[bytes | None, bytes | None]:
    """The kernels for its usual shapes, and then all. Only the parent writes the machine's cache."""
    loaded = cast(TensorRTEngine, open_engine(engine, replace(machine, kernel_cache=False)))
    loaded.add_kernels(known)
    usual = every = None
    for job in jobs:
        if isinstance(job, _Checked):
            with suppress(TrtflowError):  # validation says what is wrong with these shapes
                shapes = tuple(job.shapes[tensor.name] for tensor in loaded.inputs)
                loaded.compile_in_range(shapes, job.profile, specialize=job.is_corner)
            every = loaded.kernels()
        else:
            loaded.compile(job)
            usual = loaded.kernels()
    return usual, every
