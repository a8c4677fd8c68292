"""Running variants on this machine, in worker processes that each take one after another."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from trtflow import backends
from trtflow.sweeps.task import Task
from trtflow.sweeps.variants import Variant
from trtflow.system.gpu import Gpu, all_gpus
from trtflow.system.worker import Worker, cores

_MOST_IDLE_BYTES = 3e9  # a worker that has grown past this is replaced


def _default_jobs(size: float) -> int:
    """As many as there are cores, if the host's memory allows."""
    return max(int(min(cores(), psutil.virtual_memory().available // (2e9 + 6 * size))), 1)


def _jobs_on(gpus: Sequence[Gpu], size: float) -> int:
    return max(int(sum(gpu.memory for gpu in gpus) // (2e9 + 4 * size)), 1)


def _model_bytes(model: str) -> float:
    """From the file and those named like it, where weights lie; 0.5 GB for one not fetched yet."""
    path = Path(model).expanduser()
    if not path.is_file():
        return 0 if model == "None" else 5e8
    beside = (
        f
        for f in path.parent.iterdir()
        if f.name.startswith(path.name) or f.suffix in (".bin", ".data")
    )
    return sum(file.stat().st_size for file in beside if file.is_file())


def run(task: Task, jobs: int | None, *, spreads: bool) -> None:
    """With `spreads`, the variants are shared out over all GPUs."""
    variants = list(task.variants.values())
    on_gpu = any(backends.named(each.config["backend"]).uses_gpu for each in variants)
    size = max(map(_model_bytes, {str(variant.config.get("model")) for variant in variants}))
    count = min(jobs or _default_jobs(size), len(variants))
    waiting = deque(variants)
    workers: dict[int, Worker] = {}
    stopping = threading.Event()

    def next_variant() -> Variant | None:
        if not (stopping.is_set() or (task.deadline and time.time() > task.deadline)):
            with suppress(IndexError):
                return waiting.popleft()
        return None

    def serve(lane: int) -> None:
        while variant := next_variant():
            worker = workers[lane] = workers.get(lane) or Worker()
            device = lane % len(gpus) if spreads and gpus else None
            fit = not stopping.is_set() and task.run_in(worker, variant, device)
            # One that held a GPU takes half a second to end, so it does that beside the others.
            if not (fit and waiting) or worker.memory() > _MOST_IDLE_BYTES:
                workers.pop(lane).stop()

    pool = ThreadPoolExecutor(count)
    try:
        for lane in range(count):  # they import while this process starts CUDA
            workers[lane] = Worker()
            workers[lane].send(f"{Task.__module__}.prepare")
        gpus = all_gpus() if on_gpu else ()
        task = replace(task, gpus=gpus if on_gpu else None)
        lanes = count if jobs or not gpus else min(count, _jobs_on(gpus, size))
        for lane in range(lanes, count):
            workers.pop(lane).stop()
        for served in [pool.submit(serve, lane) for lane in range(lanes)]:
            served.result()
    finally:
        stopping.set()
        for worker in list(workers.values()):
            worker.kill()
        pool.shutdown()
        for worker in workers.values():
            worker.stop()
