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


def _default_jobs(variants: Sequence[Variant], gpus: Sequence[Gpu]) -> int:
    """As many as there are cores, if the memory of the host and of the GPUs allows."""
    size = max(map(_model_bytes, {str(variant.config.get("model")) for variant in variants}))
    limits = [cores(), psutil.virtual_memory().available // (2e9 + 6 * size)]
    if gpus:
        limits.append(sum(gpu.memory for gpu in gpus) // (2e9 + 4 * size))
    return max(int(min(limits)), 1)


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
    gpus = all_gpus() if on_gpu else ()
    task = replace(task, gpus=gpus if on_gpu else None)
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

    lanes = range(min(jobs or _default_jobs(variants, gpus), len(waiting)))
    pool = ThreadPoolExecutor(max(len(lanes), 1))
    try:
        for served in [pool.submit(serve, lane) for lane in lanes]:
            served.result()
    finally:
        stopping.set()
        for worker in list(workers.values()):
            worker.kill()
        pool.shutdown()
        for worker in workers.values():
            worker.stop()
