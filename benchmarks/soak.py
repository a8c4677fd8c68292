"""100,000 calls of mixed shapes from 8 threads: are answers right, and is memory flat?

    python benchmarks/soak.py ENGINE MODEL.onnx

For a text encoder such as MiniLM, built with batch 1 to 2 and length 8 to 128, or more. The 50
shapes outnumber the 40 graphs that the runtime is allowed.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import psutil
import pynvml

import trtflow

THREADS, CALLS, REPORTS, LENGTHS = 8, 100_000, 10, range(8, 129, 5)


def sentence(engine, rows, length):
    ids = np.random.default_rng(length).integers(1000, 30000, (1, length)).repeat(rows, 0)
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    return {tensor.name: given[tensor.name] for tensor in engine.inputs}


def main(engine_path, model_path):
    pynvml.nvmlInit()
    reference = onnxruntime.InferenceSession(model_path)
    with trtflow.load(engine_path, max_graphs=40) as engine, ThreadPoolExecutor(THREADS) as pool:
        inputs = {(r, n): sentence(engine, r, n) for r in (1, 2) for n in LENGTHS}
        right = {n: reference.run(None, inputs[1, n])[0][0, ::8].ravel() for n in LENGTHS}
        shapes = list(inputs)

        def work(seed):
            worst = 0.0
            for index in np.random.default_rng(seed).integers(
                0, len(shapes), CALLS // REPORTS // THREADS
            ):
                (got,) = engine(inputs[shapes[index]]).values()
                expected = right[shapes[index][1]]
                error = np.linalg.norm(got[-1, ::8].ravel() - expected) / np.linalg.norm(expected)
                assert error < 0.01 and got.shape[:2] == shapes[index], (shapes[index], error)
                worst = max(worst, error)
            return worst

        for report in range(1, REPORTS + 1):
            start = time.perf_counter()
            worst = max(pool.map(work, range(report * THREADS, (report + 1) * THREADS)))
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(
                pynvml.nvmlDeviceGetHandleByIndex(0)
            )
            on_gpu = sum(each.usedGpuMemory for each in users if each.pid == os.getpid())
            print(
                f"{report * CALLS // REPORTS:>7} calls  {time.perf_counter() - start:5.1f} s  error {worst:.4f}"
                f"  host {psutil.Process().memory_info().rss >> 20} MiB  GPU {on_gpu >> 20} MiB"
                f"  graphs {engine.cached['graphs']}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
