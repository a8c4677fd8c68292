"""Engines under a service's traffic, beside the peers, in one run.

    python benchmarks/traffic.py FOLDER [images sentences decoder detector other soak]

Needs a GPU, torch, timm, transformers, sentence-transformers and the peers of calls.py. With
TRITONSERVER set to its program, Triton is timed too. PEERS=0 leaves all peers out. FOLDER gets the
models, which have seeded weights, and their engines.
"""

import atexit
import functools
import gc
import itertools
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soak
import triton_clients
from timing import TRTFLOW, medians

import trtflow
from trtflow.measure.timing import time_callers

PEERS = os.environ.get("PEERS") != "0"
BATCH = "+dims.batch=[1,8,32]"
MINILM = ["minilm", BATCH, "+dims.length=[1,32,128]", "data=sentences.npz"]
# With seeded weights these two miss fp16's budget, so they are only timed.
UNCHECKED = ["~stages.validate", "convert.scales=[normal]"]
BUILDS = {
    "images": ["resnet50", BATCH, "data=images.npz"],
    "sentences": MINILM,
    "decoder": ["gpt2", "+dims.batch=1", "+dims.past=[1,32,128]", *UNCHECKED],
    "detector": ["detr", "+dims.height=[320,480,800]", "+dims.width=[320,640,800]", *UNCHECKED],
    "other": ["vit", BATCH, "data=images.npz"],
    "soak": MINILM,
}
random = np.random.default_rng(0)
say = functools.partial(print, flush=True)


def images(rows, height=224, width=224):
    return {"x": random.standard_normal((rows, 3, height, width), np.float32)}


def sentences(count, lengths=(8, 41)):
    ids = (random.integers(1000, 30000, (1, n)) for n in random.integers(*lengths, count))
    return [{"input_ids": each, "attention_mask": np.ones_like(each)} for each in ids]


def build(name, *words):
    """Into a folder of the model's name, unless that is there."""
    if not Path(f"{name}.onnx").exists():
        from models import export

        export(name, ".")
    if not Path(name).exists():
        common = [f"model={name}.onnx", "precision=fp16", "tracking.enabled=false"]
        command = [*TRTFLOW, *common, "~stages.benchmark", f"output_dir=runs/{name}", *words]
        done = subprocess.run(command, capture_output=True, text=True)
        assert not done.returncode, done.stdout + done.stderr
        result = trtflow.Result.read(max(Path("runs", name).glob("2*/*/result.json")).parent)
        Path(name).symlink_to(result.folder)
        stages = ", ".join(f"{each.name} {each.seconds:.1f}" for each in result.stages)
        say(f"{name}: {result.status}; seconds: {stages}")


def callers(title, call, requests, counts=(1, 8, 64), seconds=0.6):
    """Each thread goes through its own share of the requests."""
    figures = []
    for count in counts:
        shares = [itertools.cycle(requests[index::count]) for index in range(count)]
        calls = [lambda share=share: call(next(share)) for share in shares]
        time_callers(calls, 0.1)
        rate, times = time_callers(calls, seconds)
        figures.append(f"{count}: {rate:,.0f}/s, p99 {np.percentile(times, 99):.1f} ms")
    say(f"  {title}, by threads:", "; ".join(figures))


def mapped(title, call, requests):
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        call(requests)
        rates.append(len(requests) / (time.perf_counter() - start))
    say(f"  {title}: {np.median(rates):,.0f}/s")


def timed(call, requests):
    times = []
    for inputs in requests:
        start = time.perf_counter()
        call(inputs)
        times.append((time.perf_counter() - start) * 1e3)
    return times


def spread(times):
    return "median {:.2f}, p99 {:.1f}, slowest {:.1f} ms".format(
        *np.percentile(times, (50, 99, 100))
    )


def handing_over():
    """The limit for blocked threads: each hands a lock to a thread that does nothing but free it."""
    waiting = queue.SimpleQueue()

    def serve():
        while lock := waiting.get():
            lock.release()

    def call(_):
        lock = threading.Lock()
        lock.acquire()
        waiting.put(lock)
        lock.acquire()

    threading.Thread(target=serve).start()
    callers("waking a thread, and no work", call, range(64), (64,), 0.3)
    waiting.put(None)


def cold_start(name):
    """As on a new machine: in a new process, with trtflow's and the driver's caches empty."""
    with tempfile.TemporaryDirectory() as empty:
        variables = os.environ | {"XDG_CACHE_HOME": empty, "CUDA_CACHE_PATH": f"{empty}/cuda"}
        subprocess.run([sys.executable, __file__, ".", "--first-calls", name], env=variables)


def first_calls(name):
    start = time.perf_counter()
    with trtflow.load(name) as engine:
        seconds, batches = time.perf_counter() - start, images(32)["x"]
        requests = [batches[:rows] for rows in random.permutation(32).repeat(12) + 1]
        times = timed(engine, sentences(2000, (1, 129)) if name == "minilm" else requests)
        memory = engine.cached["memory"] >> 20
    say(f"  load {seconds:.2f} s, {memory} MiB of buffers; then at every size: {spread(times)}")


def polygraphy(name):
    """One runner on the same plan, which its callers take in turns: it is not thread-safe."""
    from calls import TrtRunner, engine_from_bytes

    runner, lock = (
        TrtRunner(engine_from_bytes(Path(name, "model.engine").read_bytes())),
        threading.Lock(),
    )
    runner.activate()
    atexit.register(runner.deactivate)

    def call(inputs):
        with lock:
            return {key: array.copy() for key, array in runner.infer(inputs).items()}

    return call


def triton(name, requests, counts, instances):
    if PEERS and "TRITONSERVER" in os.environ:
        shutil.rmtree("triton", ignore_errors=True)
        words = ["pipeline=export", f"engine={name}", "export.dir=triton", "tracking.enabled=false"]
        trtflow.run(words, quiet=True)
        with triton_clients.serving(Path("triton"), instances) as port:
            rates = [triton_clients.rate(port, requests, count) for count in counts]
        figures = "; ".join(f"{n}: {rate:,.0f}/s" for n, rate in zip(counts, rates, strict=True))
        say(f"  Triton with {instances} instances, by clients: {figures}")


def time_images(name="resnet50"):
    cold_start(name)
    requests = [images(1) for _ in range(64)]
    with trtflow.load(name) as engine, trtflow.load(name, merge=False) as apart:
        alone = medians({"merging": lambda: engine(requests[0]), "not": lambda: apart(requests[0])})
        say("  a lone caller: {merging:.3f} ms, with merge=False {not:.3f}".format(**alone))
        callers("trtflow", engine, requests, (1, 2, 4, 8, 16, 64))
        callers("merge=False", apart, requests, (1, 2, 8, 64))
        mapped("map of single images", lambda every: list(engine.map(every)), requests * 40)
        mapped("map, in batches of 32", lambda every: list(engine.map(every)), [images(32)] * 100)
    handing_over()
    if PEERS:
        callers("Polygraphy", polygraphy(name), requests, (1, 64), 0.5)
    for instances in (1, 3) if name == "resnet50" else ():
        triton(name, requests, (8, 64), instances)


def time_other():
    time_images("vit")


def time_sentences():
    cold_start("minilm")
    requests = sentences(8192)
    with trtflow.load("minilm") as engine:
        callers("trtflow", engine, requests)
        mapped("map", lambda every: list(engine.map(every)), requests)
    if not PEERS:
        return
    from calls import provider_session

    words = ["model=minilm.onnx", *MINILM[1:], "precision=fp16", "output_dir=runs/minilm"]
    words += ["pipeline=build", "backend=onnxruntime", "tracking.enabled=false"]
    graph = trtflow.run(words, quiet=True).engine.path
    corners = (sentences(1, (length, length + 1))[0] for length in (8, 32, 128))
    session = provider_session(graph, *corners, cuda_graph=False)
    peers = {"Polygraphy": polygraphy("minilm"), "provider": lambda x: session.run(None, x)}
    for title, call in peers.items():
        timed(call, requests[:300])  # every length is compiled first
        callers(title, call, requests, (1, 64), 0.5)
    triton("minilm", requests, (64,), 3)
    sentence_transformers(requests)


def sentence_transformers(requests):
    """Its own `encode`, given the tokens, so that neither side pays for a tokenizer."""
    import torch
    from models import minilm_config
    from sentence_transformers import SentenceTransformer, models
    from transformers import BertModel, BertTokenizer

    BertModel(minilm_config()).save_pretrained("sentence-model")
    BertTokenizer().save_pretrained("sentence-model")
    modules = [models.Transformer("sentence-model"), models.Pooling(384), models.Normalize()]
    model = SentenceTransformer(modules=modules, device="cuda").half()
    # It sorts texts by their length, so each text is as long as its sentence.
    tokens = {
        f"{i:05}".ljust(5 + r["input_ids"].size): r["input_ids"][0] for i, r in enumerate(requests)
    }

    def padded(texts, *_, **__):
        ids = np.zeros((len(texts), max(len(tokens[text]) for text in texts)), np.int64)
        for row, text in zip(ids, texts, strict=True):
            row[: len(tokens[text])] = tokens[text]
        return {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(ids.clip(0, 1)),
        }

    model.tokenize = model.preprocess = padded
    texts = list(tokens)
    for size in (32, 256):
        encode = functools.partial(model.encode, batch_size=size)
        mapped(f"sentence-transformers, batch_size={size}", encode, texts)


def time_decoder(tokens=64, passes=16):
    import torch

    def generate():
        inputs = {t.name: torch.zeros(1, 12, 1, 64, device="cuda") for t in engine.inputs}
        inputs["input_ids"] = torch.ones(1, 1, dtype=torch.int64, device="cuda")
        for _ in range(tokens):
            logits, *cache = engine(inputs).values()
            inputs = dict(zip(inputs, (logits.argmax(-1), *cache), strict=True))

    def rate(work):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return f"{tokens / (time.perf_counter() - start):,.0f}"

    torch.zeros(1, 1, 9, device="cuda").argmax(-1) + torch.ones(1, dtype=torch.int64, device="cuda")
    gc.collect()  # or the garbage of the imports is collected in some pass
    with trtflow.load("gpt2", kernel_cache=False) as engine:
        say("  tokens/s in each pass:", *(rate(generate) for _ in range(passes)))
        start, rates = time.perf_counter(), []
        while time.perf_counter() < start + 6:
            rates.append(float(rate(generate).replace(",", "")))
        say(f"  in 6 s more: lowest {min(rates):,.0f}, at the end {np.median(rates[-9:]):,.0f}")
    if PEERS:
        from transformers import GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config()).half().cuda().eval()
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
        work = functools.partial(
            model.generate, torch.ones(1, 1, dtype=torch.int64).cuda(), **options
        )
        say("  transformers' generate:", *(rate(work) for _ in range(3)))


def time_detector():
    """One thread sends sizes that are new, while another keeps sending one that is not."""
    new, usual = [images(1, *random.integers(320, 801, 2)) for _ in range(4)], images(1, 480, 640)
    with trtflow.load("detr", kernel_cache=False) as engine, ThreadPoolExecutor(1) as pool:
        say("  the usual size, alone:", spread(timed(engine, [usual] * 300)))
        first = pool.submit(timed, engine, new)
        beside = timed(engine, (usual for _ in iter(first.done, True)))
        say("  a new size:", spread(first.result()))
        say("  the usual size, meanwhile:", spread(beside))
        say("  those sizes again, in turns:", spread(timed(engine, new * 150)))
        callers("trtflow", engine, new * 2, (1, 8))


def time_soak():
    soak.main("minilm", "minilm.onnx")


def main(parts):
    np.savez("images.npz", **images(4))
    ids = random.integers(1000, 30000, (8, 32))
    mask = np.arange(32) < random.integers(8, 33, (8, 1))
    np.savez("sentences.npz", input_ids=ids, attention_mask=mask.astype(np.int64))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda words: build(*words), {tuple(BUILDS[part]) for part in parts}))
    for part in parts:
        say(part)
        globals()[f"time_{part}"]()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    if sys.argv[2:3] == ["--first-calls"]:
        first_calls(sys.argv[3])
    else:
        main(sys.argv[2:] or list(BUILDS))
