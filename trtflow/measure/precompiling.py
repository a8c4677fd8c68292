"""Compiling an engine's kernels ahead of its first call, on several cores where that pays."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import cast

import psutil

from trtflow.artifacts import Context, Engine
from trtflow.config.settings import Machine
from trtflow.measure.runners import open_engine
from trtflow.runtime.engine import TensorRTEngine
from trtflow.system.gpu import Gpu
from trtflow.system.worker import Worker, cores

_SECONDS_TO_START = 3  # a worker, up to its first kernel
_BYTES_A_WORKER = 2**31  # on the host and on the GPU, besides the plan


def compile_kernels(
    engine: Engine, machine: Machine, device: Gpu, context: Context
) -> bytes | None:
    """Workers are processes, since TensorRT-RTX 1.6 compiles a profile under Python's lock."""
    with ExitStack() as stack:
        loaded = cast(TensorRTEngine, stack.enter_context(open_engine(engine, machine)))
        context.progress("compiling")
        started = time.perf_counter()
        loaded.context("user_managed").close()  # compiles the first profile, as any context does
        count = len(loaded.usual_shapes)
        saved = (time.perf_counter() - started) * (count - 1)  # if each takes as long as that one
        # A sweep's variants keep the cores busy as it is.
        if saved > _SECONDS_TO_START and not context.timing_lock:
            shares = min(count, _most_workers(engine, device))
            workers = [stack.enter_context(Worker()) for _ in range(shares if shares > 1 else 0)]
            arguments = (f"{__name__}.compile_share", engine, machine, loaded.kernels())

            def share(index: int) -> bytes:
                return cast(bytes, workers[index].call(*arguments, slice(index, None, shares)))

            pool = ThreadPoolExecutor(shares)
            stack.callback(pool.shutdown, wait=False)  # the workers end next, and so its threads
            for compiled in pool.map(share, range(len(workers))):
                loaded.add_kernels(compiled)
        loaded.prepare(callers=1)
        return loaded.kernels()


def _most_workers(engine: Engine, device: Gpu) -> int:
    memory = min(device.memory // 4, psutil.virtual_memory().available // 2)
    return max(min(cores() - 1, memory // (_BYTES_A_WORKER + 2 * engine.bytes)), 1)


def compile_share(
    engine: Engine, machine: Machine, known: bytes | None, share: slice
) -> bytes | None:
    """In a worker, which is then killed: only the parent writes the machine's kernel cache."""
    loaded = cast(TensorRTEngine, open_engine(engine, replace(machine, kernel_cache=False)))
    loaded.add_kernels(known)
    for shapes in loaded.usual_shapes[share]:
        loaded.compile(shapes)
    return loaded.kernels()
