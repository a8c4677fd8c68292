"""Default fp16 engines beside the plain conversion and torch.compile, in GPU time, in one run.

    python benchmarks/engines.py FOLDER [resnet50:32 vit_base:1 ...]

Needs a GPU, torch, timm and transformers. FOLDER gets the models, which have seeded weights.
Everything is compiled first, side by side, and then timed in turns in a CUDA graph. torch.compile
gets frozen weights, channels last, cuDNN's search and fp16 inputs. MODES lists its modes to time:
"default" unless it is set, and "default max-autotune-no-cudagraphs" takes minutes more a model.
What is not ready after SECONDS_TO_COMPILE is left out. LAYERS=1 also prints where each engine's time goes.
"""

import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from models import batched, export, sample
from timing import TRTFLOW

import trtflow
from trtflow.graph.session import Session

CASES = "resnet50:32 vit_base:32 bert_base:32 convnext:32 swin:32 resnext:32"
CASES += " efficientnet:32 whisper:8 llama:32 regnet:32 inception:32 t5:32"
CASES += " densenet:32 mobilevit:32 wav2vec2:8 vit_base:1"
MODES = os.environ.get("MODES", "default").split()
ENGINES = {"trtflow": [], "plain": ["optimize.rewrites=[]"]}
SECONDS = float(os.environ.get("SECONDS_TO_COMPILE", 3600))
ROUNDS, RUNS = 5, 20
compiled = {}  # in a peer's process


def gpu_ms(launch, stream):
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    for _ in range(2):  # the first pass warms up
        start.record(stream)
        for _ in range(RUNS):
            launch()
        end.record(stream)
        end.synchronize()
    return start.elapsed_time(end) / RUNS


def compile_peer(name, batch, mode):
    torch._inductor.config.freezing = torch.backends.cudnn.benchmark = True
    torch.set_num_threads(1)
    module = batched(name)[0].half().cuda().to(memory_format=torch.channels_last)
    inputs = [torch.from_numpy(array).cuda() for array in sample(name, batch).values()]
    inputs = [x.half() if x.is_floating_point() else x for x in inputs]
    inputs = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    function = torch.compile(module, mode=mode, dynamic=False)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(stream):
        for _ in range(3):
            function(*inputs)
        with torch.cuda.graph(graph, stream=stream):
            outputs = function(*inputs)
    compiled.update(graph=graph, held=(function, inputs, outputs))


def time_peer():
    return gpu_ms(compiled["graph"].replay, torch.cuda.current_stream())


def build(name, batch, title):
    """A whole batch on the CPU would take longer than all the rest, so `compare` checks four rows."""
    output = Path("runs", f"{name}-{batch}-{title}")
    words = [f"model={name}.onnx", f"+dims.batch={batch}", f"data={name}.npz", "precision=fp16"]
    words += ["~stages.validate", "~stages.benchmark", "tracking.enabled=false"]
    command = [*TRTFLOW, *words, f"output_dir={output}", *ENGINES[title]]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return trtflow.Result.read(max(output.glob("2*/*/result.json")).parent)


def reference(name, batch):
    inputs = {key: array[:4] for key, array in sample(name, batch).items()}
    return Session(Path(f"{name}.onnx"))(inputs)["y"]


def worst_error(got, right):
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, right, strict=False))


def print_layers(engine, inputs):
    """Kernels of one kind together. Timed outside a graph, so they add up to a little more."""
    times, counts = Counter(), Counter()
    for layer in engine.time_layers(inputs):
        kind = re.sub(r"\d+", "#", re.sub(r"_myl\d+_\d+|__myl_", "", layer.name))[:70]
        times[kind] += layer.ms
        counts[kind] += 1
    for kind, ms in times.most_common(7):
        print(f"    {ms:.3f} ms in {counts[kind]} x {kind}")


def compare(name, batch, results, right, peers):
    inputs = sample(name, batch)
    with ExitStack() as stack:
        timers = {mode: lambda peer=peer: peer.submit(time_peer).result() for mode, peer in peers}
        engines = {t: stack.enter_context(trtflow.load(r.folder)) for t, r in results.items()}
        errors = ", ".join(
            f"{t} {worst_error(e(inputs)['y'], right):.5f}" for t, e in engines.items()
        )
        for title, engine in engines.items():
            engine.warm(inputs)
            slot = stack.enter_context(engine.slot(inputs, None))
            stream = torch.cuda.ExternalStream(slot.stream.handle)
            timers[title] = partial(gpu_ms, partial(slot.launch, slot.stream), stream)
        rounds = [[timer() for timer in timers.values()] for _ in range(ROUNDS)]
        ms = dict(zip(timers, np.median(rounds, axis=0), strict=True))
        print(f"{name}, batch {batch}:", ", ".join(f"{key} {t:.3f}" for key, t in ms.items()))
        optimization = results["trtflow"].optimization
        print(f"  errors: {errors}; rewrites:", *(optimization.rewrites if optimization else ()))
        if os.environ.get("LAYERS"):
            print_layers(engines["trtflow"], inputs)
    best_peer = min((ms[mode] for mode, _ in peers), default=np.nan)
    return ms["plain"] / ms["trtflow"], best_peer / ms["trtflow"]


def main(cases):
    spawn, started = multiprocessing.get_context("spawn"), time.time()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    peers = {(*case, mode): ProcessPoolExecutor(1, spawn) for case in cases for mode in MODES}
    jobs = {key: peer.submit(compile_peer, *key) for key, peer in peers.items()}
    for name in dict(cases):
        export(name, ".")
        np.savez(f"{name}.npz", **sample(name, 4))
    pool = ThreadPoolExecutor(max(os.cpu_count() // 2, 1))
    for case in cases:
        jobs |= {(*case, title): pool.submit(build, *case, title) for title in ENGINES}
        jobs[*case, "reference"] = pool.submit(reference, *case)
    ready, keys = {}, {job: key for key, job in jobs.items()}
    with suppress(TimeoutError):
        for job in as_completed(keys, SECONDS):
            if error := job.exception():
                print(*keys[job], "failed:", str(error)[-600:])
            else:
                ready[keys[job]] = job.result()
                print(f"{time.time() - started:.0f} s:", *keys[job], "is ready", file=sys.stderr)
    gains = []
    for case in cases:
        if all((*case, part) in ready for part in (*ENGINES, "reference")):
            results = {title: ready[*case, title] for title in ENGINES}
            compiled_peers = [(m, peers[*case, m]) for m in MODES if (*case, m) in ready]
            gains.append(compare(*case, results, ready[*case, "reference"], compiled_peers))
    means = np.exp(np.log(gains).mean(axis=0))
    print("geometric mean: {:.2f} x the plain conversion, {:.2f} x torch.compile".format(*means))
    for process in multiprocessing.active_children():
        process.kill()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    words = sys.argv[2:] or CASES.split()
    main([(name, int(batch)) for name, batch in (word.split(":") for word in words)])
