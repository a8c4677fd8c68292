"""Default fp16 engines beside the plain conversion and torch.compile, in GPU time, in one run.

    python benchmarks/engines.py FOLDER [resnet50:32 vit_base:1 ...]

Needs a GPU, torch, timm and transformers. FOLDER gets the models, which have seeded weights.
Everything is compiled first, side by side, and then timed in turns in a CUDA graph. torch.compile
gets frozen weights, channels last, cuDNN's search and fp16 inputs, and is timed in its default mode
and with max-autotune. PEERS=0 leaves it out, and LAYERS=1 also prints where each engine's time goes.
"""

import multiprocessing
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from models import batched, export, sample
from timing import TRTFLOW

import trtflow

CASES = "resnet50:32 vit_base:32 bert_base:32 convnext:32 swin:32 resnext:32"
CASES += " efficientnet:32 whisper:8 llama:32 vit_base:1"
MODES = ("default", "max-autotune-no-cudagraphs") if os.environ.get("PEERS") != "0" else ()
ENGINES = {"trtflow": [], "plain": ["optimize.rewrites=[]"]}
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
    """The tolerance changes no engine. It lets one whose seeded weights miss 0.01 be timed too."""
    output = Path("runs", f"{name}-{batch}-{title}")
    words = [f"model={name}.onnx", f"+dims.batch={batch}", f"data={name}.npz", "precision=fp16"]
    words += ["validate.tolerance=0.1", "~stages.benchmark", "tracking.enabled=false"]
    command = [*TRTFLOW, *words, f"output_dir={output}", *ENGINES[title]]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return trtflow.Result.read(max(output.glob("2*/*/result.json")).parent)


def print_layers(engine, inputs):
    """Kernels of one kind together. Timed outside a graph, so they add up to a little more."""
    times, counts = Counter(), Counter()
    for layer in engine.time_layers(inputs):
        kind = re.sub(r"\d+", "#", re.sub(r"_myl\d+_\d+|__myl_", "", layer.name))[:70]
        times[kind] += layer.ms
        counts[kind] += 1
    for kind, ms in times.most_common(7):
        print(f"    {ms:.3f} ms in {counts[kind]} x {kind}")


def compare(name, batch, results, peers):
    inputs = sample(name, batch)
    with ExitStack() as stack:
        timers = {mode: lambda peer=peer: peer.submit(time_peer).result() for mode, peer in peers}
        engines = {t: stack.enter_context(trtflow.load(r.folder)) for t, r in results.items()}
        for title, engine in engines.items():
            engine.warm(inputs)
            slot = stack.enter_context(engine.slot(inputs, None))
            stream = torch.cuda.ExternalStream(slot.stream.handle)
            timers[title] = partial(gpu_ms, partial(slot.launch, slot.stream), stream)
        rounds = [[timer() for timer in timers.values()] for _ in range(ROUNDS)]
        ms = dict(zip(timers, np.median(rounds, axis=0), strict=True))
        errors = ", ".join(f"{title} {r.validation.error:.4f}" for title, r in results.items())
        print(f"{name}, batch {batch}:", ", ".join(f"{key} {t:.3f}" for key, t in ms.items()))
        optimization = results["trtflow"].optimization
        print(f"  errors: {errors}; rewrites:", *(optimization.rewrites if optimization else ()))
        if os.environ.get("LAYERS"):
            print_layers(engines["trtflow"], inputs)
    best_peer = min((ms[mode] for mode, _ in peers), default=np.nan)
    return ms["plain"] / ms["trtflow"], best_peer / ms["trtflow"]


def main(cases):
    spawn = multiprocessing.get_context("spawn")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    peers = {(*case, mode): ProcessPoolExecutor(1, spawn) for case in cases for mode in MODES}
    compiling = {key: peer.submit(compile_peer, *key) for key, peer in peers.items()}
    for name in dict(cases):
        export(name, ".")
        np.savez(f"{name}.npz", **sample(name, 4))
    with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as pool:
        built = {(*c, title): pool.submit(build, *c, title) for c in cases for title in ENGINES}
    for key, future in (compiling | built).items():
        if error := future.exception():
            print(*key, "failed:", str(error)[-600:])
    gains = []
    for case in cases:
        if not any(built[*case, title].exception() for title in ENGINES):
            results = {title: built[*case, title].result() for title in ENGINES}
            ready = [(m, peers[*case, m]) for m in MODES if not compiling[*case, m].exception()]
            gains.append(compare(*case, results, ready))
    means = np.exp(np.log(gains).mean(axis=0))
    print("geometric mean: {:.2f} x the plain conversion, {:.2f} x torch.compile".format(*means))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    words = sys.argv[2:] or CASES.split()
    main([(name, int(batch)) for name, batch in (word.split(":") for word in words)])
