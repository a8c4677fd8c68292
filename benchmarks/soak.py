"""100,000 calls of mixed shapes from 64 threads: is each answer its own, and is memory flat?

    python benchmarks/soak.py ENGINE MODEL.onnx

For a text encoder such as MiniLM, built with batch 1 to 2 and length 8 to 128, or more.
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

THREADS, CALLS, REPORTS, REQUESTS = 64, 100_000, 10, 500


def sentence(engine, rows, length, seed=0):
    ids = np.random.default_rng([seed, length]).integers(1000, 30000, (rows, length))
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    return {tensor.name: given[tensor.name] for tensor in engine.inputs}


def main(engine_path, model_path):
    pynvml.nvmlInit()
    reference = onnxruntime.InferenceSession(model_path)
    with trtflow.load(engine_path) as engine, ThreadPoolExecutor(THREADS) as pool:
        inputs = [sentence(engine, 1 + n % 2, 8 + n % 121, n) for n in range(REQUESTS)]
        right = [reference.run(None, each)[0] for each in inputs]

        def work(indices):
            worst = 0.0
            for index in indices:
                (got,), expected = engine(inputs[index]).values(), right[index]
                error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
                assert error < 0.01 and got.shape == expected.shape, (index, error)
                worst = max(worst, error)
            return worst

        for report in range(1, REPORTS + 1):
            start = time.perf_counter()
            drawn = np.random.default_rng(report).integers(0, REQUESTS, CALLS // REPORTS)
            worst = max(pool.map(work, np.array_split(drawn, THREADS)))
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(
                pynvml.nvmlDeviceGetHandleByIndex(0)
            )
            on_gpu = sum(each.usedGpuMemory for each in users if each.pid == os.getpid())
            print(
                f"{report * CALLS // REPORTS:>7} calls  {time.perf_counter() - start:5.1f} s  error {worst:.4f}"
                f"  host {psutil.Process().memory_info().rss >> 20} MiB  GPU {on_gpu >> 20} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
