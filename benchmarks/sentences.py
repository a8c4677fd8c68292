"""Single sentences of random length, 8 to 40 tokens, beside the peers.

    python benchmarks/sentences.py ENGINE CONVERTED.onnx

CONVERTED.onnx is the same graph for ONNX Runtime's provider: the engine of `backend=onnxruntime`.
"""

import sys
import time
from pathlib import Path

import numpy as np
from calls import TrtRunner, engine_from_bytes, provider_session
from soak import sentence

import trtflow

SECONDS = 7  # at most, for a pass of 2,000 calls


def main(engine_path, graph):
    with (
        trtflow.load(engine_path) as engine,
        TrtRunner(engine_from_bytes(Path(engine_path).read_bytes())) as runner,
    ):
        lengths = np.random.default_rng(0).integers(8, 41, 2000)
        traffic = [sentence(engine, 1, length) for length in lengths]
        session = provider_session(graph, *(sentence(engine, 1, length) for length in (8, 16, 128)))
        contenders = {
            "trtflow": engine,
            "Polygraphy": runner.infer,
            "provider": lambda x: session.run(None, x),
        }
        for name, call in contenders.items():
            passes = []
            for _ in range(2):
                start, count = time.perf_counter(), 0
                while count < len(traffic) and time.perf_counter() < start + SECONDS:
                    call(traffic[count])
                    count += 1
                passes.append(
                    f"{(time.perf_counter() - start) / count * 1e3:.3f} ms in {count} calls"
                )
            print(f"{name}: mean {passes[0]}, then {passes[1]}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
