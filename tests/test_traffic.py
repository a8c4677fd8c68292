"""Many callers on one engine. All but the kernels' tests also run on the onnxruntime backend."""

import asyncio
import gc
import json
import pickle
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import graphs
import trtflow
from conftest import QUICK, run, soon
from graphs import answer, error, noise
from trtflow.artifacts import Engine
from trtflow.records.manifest import kernels_path, open_engine, write_manifest
from trtflow.tracking.fields import metrics

RANGE = "+dims.batch=[1,4,8]"
TEXT = ["+dims.batch=[1,4,4]", "+dims.length=[1,16,32]"]


class Gate:
    """Holds the engine's batches back until it is opened, and notes how many calls each has."""

    def __init__(self, engine):
        self.batches, self._open, start = [], threading.Event(), engine._start

        def gated(calls, borrow=True):
            self.batches.append(calls)
            assert self._open.wait(30)
            return start(calls, borrow)

        engine._start = gated

    def fill(self, engine, inputs):
        """Keep every lane busy."""
        futures = []
        self.lanes = engine._lanes_for(engine._call(inputs, None, None))
        while self.lanes._free:
            futures.append(engine.submit(inputs))
            assert soon(lambda: len(self.batches) == len(futures))
        self.batches.clear()
        return futures

    def open(self):
        self._open.set()

    @property
    def counts(self):
        return sorted(map(len, self.batches), reverse=True)


def together(engine, requests):
    """Their futures once all have ended, having waited at the same time; and the batches' sizes."""
    gate = Gate(engine)
    gate.fill(engine, requests[0])
    futures = [engine.submit(each) for each in requests]
    gate.open()
    for future in futures:
        future.exception(30)
    return futures, gate.counts


def sentence(length, rows=1, seed=0):
    ids = np.random.default_rng([seed, length]).integers(1, 37, (rows, length))
    return {"ids": ids, "mask": np.ones_like(ids)}


def is_right(got, inputs):
    right = answer(inputs if isinstance(inputs, dict) else {"x": inputs})["y"]
    return got["y"].shape == right.shape and error(got["y"], right) < 5e-3


def test_calls_that_wait_together_run_as_one_batch_and_see_only_their_own_rows(build):
    requests = [noise(rows, 32, seed=seed) for seed, rows in enumerate((1, 3, 1, 2, 5, 1))]
    requests[2][:] = np.nan
    with trtflow.load(build(graphs.dense(), RANGE)) as engine:
        futures, counts = together(engine, requests)
    assert counts == [5, 1]
    for index in (0, 1, 3, 4, 5):
        assert is_right(futures[index].result(), requests[index])
    assert futures[1].result()["y"].base is None  # or the others' rows would be within reach


def test_large_rows_are_merged_too(build):
    model = graphs.write("(float[batch,70000] x) => (float[batch,70000] y) { y = Neg(x) }")
    requests = [noise(rows, 70000, seed=seed) for seed, rows in enumerate((1, 2, 1, 1))]
    with trtflow.load(build(model, RANGE)) as engine:
        assert np.array_equal(engine(np.asfortranarray(noise(3, 70000)))["y"], -noise(3, 70000))
        assert all(map(is_right, engine.map(requests), requests))
        futures, counts = together(engine, requests)
    assert counts == [4] and all(
        is_right(f.result(), x) for f, x in zip(futures, requests, strict=True)
    )


def test_blocked_callers_of_large_inputs_each_get_their_own_answer(build):
    model = graphs.write("(float[batch,70000] x) => (float[batch,70000] y) { y = Neg(x) }")
    requests = [noise(1 + seed // 20, 70000, seed=seed) for seed in range(24)]

    def is_its_own(index):
        x = requests[index % 24]
        return np.array_equal(engine({"x": x} if index % 5 else x)["y"], -x)

    with (
        trtflow.load(build(model, "+dims.batch=[1,2,4]")) as engine,
        ThreadPoolExecutor(24) as pool,
    ):
        assert all(pool.map(is_its_own, range(600)))


def test_sentences_of_other_lengths_are_merged_unless_their_mask_starts_with_zero(build):
    requests = [sentence(5), sentence(17, 2), sentence(1), sentence(6)]
    requests[1]["mask"][1, 9:] = 0
    requests[3]["mask"][:] = 0  # its attention is an average of every place
    with trtflow.load(build(graphs.embedding(), *TEXT)) as engine:
        assert [engine.pads(each) for each in requests] == [True, True, True, False]
        assert all(is_right(engine(each), each) for each in requests)
        futures, counts = together(engine, requests)
    assert counts == [3, 1]
    assert all(is_right(f.result(), each) for f, each in zip(futures, requests, strict=True))


@pytest.mark.parametrize("why", ["mixes rows", "older", "merge=False"])
def test_calls_stay_apart_without_a_proof_or_when_asked(build, why):
    path = build(graphs.centred(axis=0 if why == "mixes rows" else 1), RANGE)
    if why == "older":
        write_manifest(Engine(path, replace(open_engine(path).manifest, batching=None)))
    requests = [noise(3, 8, seed=seed) for seed in range(4)]
    with trtflow.load(path, merge=why != "merge=False") as engine:
        assert engine.pads(requests[0]) == (why == "merge=False")
        assert all(map(is_right, engine.map(requests), requests))
        futures, counts = together(engine, requests)
    assert counts == [1] * 4
    assert all(is_right(f.result(), x) for f, x in zip(futures, requests, strict=True))


def test_a_bad_input_fails_only_its_own_call():
    requests = [sentence(4), sentence(4, seed=1), sentence(40), {"ids": np.ones((1, 4), int)}]
    requests[1]["ids"][0, 0] = 999  # only the run itself shows this one
    path = run("pipeline=build", "backend=onnxruntime", graphs.embedding(), *TEXT).engine.path
    with trtflow.load(path) as engine:
        futures, counts = together(engine, requests)
        got = []
        with pytest.raises(trtflow.TrtflowError, match="999"):
            got.extend(engine.map([requests[0], *requests[:2]]))
    assert counts[0] == 2 and is_right(futures[0].result(), requests[0])
    assert len(got) == 2 and is_right(got[1], requests[0])
    for future, message in zip(futures[1:], ("999", "outside", "missing"), strict=True):
        assert message in str(future.exception())


def test_a_blocked_caller_gets_its_own_error(build):
    with trtflow.load(build(graphs.dense(), RANGE)) as engine, ThreadPoolExecutor(3) as pool:
        gate = Gate(engine)
        gate.fill(engine, noise(1, 32))
        calls = [pool.submit(engine, x) for x in (noise(2, 32), noise(9, 32), noise(3, 32))]
        assert soon(lambda: len(gate.lanes._arrivals) == 3)
        gate.open()
        assert "outside" in str(calls[1].exception(10))
        assert is_right(calls[0].result(10), noise(2, 32)) and is_right(
            calls[2].result(), noise(3, 32)
        )


def test_the_queue_is_bounded_and_closing_ends_every_waiting_call(build):
    x = noise(1, 32)
    with ThreadPoolExecutor(2) as pool:
        engine = trtflow.load(build(graphs.dense(), RANGE), max_queue=2)
        gate = Gate(engine)
        running = gate.fill(engine, x)
        waiting = [engine.submit(x), engine.submit(x), pool.submit(engine, x)]
        assert soon(lambda: len(gate.lanes._arrivals) == 1) and waiting[0].cancel()
        blocked = pool.submit(engine.submit, x)
        time.sleep(0.1)
        assert not blocked.done()
        threading.Timer(0.1, gate.open).start()
        engine.close()
        assert all(future.done() for future in running)
        for future in (*waiting[1:], blocked.result(10), engine.submit(x)):
            assert "closed" in str(future.exception(10))


def test_a_signal_handler_can_close_the_engine_in_the_middle_of_a_call(build):
    script = f"""
import signal, numpy as np, trtflow
engine = trtflow.load({str(build(graphs.dense(), RANGE))!r})
signal.signal(signal.SIGTERM, lambda *_: engine.close())
wake = engine._lanes._wake  # which runs under the lanes' lock
engine._lanes._wake = lambda: (signal.raise_signal(signal.SIGTERM), wake())
print(engine(np.ones((2, 32), "f"))["y"].shape, engine.submit({{}}).exception())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (b"(2, 24) this engine is closed.\n", b"")


def test_a_signal_handler_can_close_the_engine_while_a_future_is_locked(build):
    script = f"""
import signal, threading, numpy as np, trtflow
engine = trtflow.load({str(build(graphs.dense(), RANGE))!r})
signal.signal(signal.SIGTERM, lambda *_: engine.close())
start, started, go = engine._start, threading.Event(), threading.Event()
engine._start = lambda *call: (started.set(), go.wait(), start(*call))[-1]
future = engine.submit(np.ones((2, 32), "f"))
started.wait()
wait = future._condition.wait  # which is called under the future's lock
future._condition.wait = lambda _: (go.set(), signal.raise_signal(signal.SIGTERM), wait())
future.exception()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=20)


def test_submit_copies_its_input_and_serves_asyncio_and_callbacks(build):
    async def ask(x):
        buffer = x.copy()
        future = engine.submit(buffer)
        buffer[:] = 0
        return await asyncio.wrap_future(future)

    async def ask_all():
        return await asyncio.gather(*map(ask, requests))

    requests, again = [noise(1 + seed % 3, 32, seed=seed) for seed in range(40)], []
    with trtflow.load(build(graphs.dense(), RANGE), max_queue=2) as engine:
        assert all(map(is_right, asyncio.run(ask_all()), requests))
        for x in requests:
            engine.submit(x).add_done_callback(lambda _, x=x: again.append(engine(x)))
        assert soon(lambda: len(again) == len(requests))


def test_a_slow_callback_does_not_hold_up_a_caller_in_its_batch(build):
    x, may_end = noise(1, 32), threading.Event()
    with trtflow.load(build(graphs.dense(), RANGE)) as engine, ThreadPoolExecutor(1) as pool:
        gate = Gate(engine)
        gate.fill(engine, x)
        engine.submit(x).add_done_callback(lambda _: may_end.wait(10))
        blocked = pool.submit(engine, x)
        assert soon(lambda: gate.lanes._arrivals)
        gate.open()
        assert is_right(blocked.result(5), x)
        may_end.set()


def test_a_forked_child_has_a_queue_of_its_own():
    path = run("pipeline=build", "backend=onnxruntime", graphs.dense(), RANGE).engine.path
    script = f"""
import os, numpy, trtflow
engine, x = trtflow.load({str(path)!r}), numpy.ones((1, 32), "float32")
engine.submit(x).result()
if not os.fork():
    print(engine.submit(x).result(10)["y"].shape, flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(1, 24)\n"


def test_an_engine_that_is_dropped_ends_its_threads(build):
    engine = trtflow.load(build(graphs.dense(), RANGE))
    future, threads, left = engine.submit(noise(1, 32)), engine._lanes._threads, weakref.ref(engine)
    del engine
    assert is_right(future.result(30), noise(1, 32))
    assert soon(
        lambda: gc.collect() >= 0 and not left() and not any(t.is_alive() for t in threads.values())
    )


def test_map_groups_sentences_of_like_length_and_keeps_their_order(build):
    requests = [sentence((3, 30)[seed % 2], seed=seed) for seed in range(100)]
    with trtflow.load(build(graphs.embedding(), *TEXT)) as engine:
        (gate := Gate(engine)).open()
        got = list(engine.map(requests))
    assert len(got) == 100 and all(map(is_right, got, requests))
    mixed = [calls for calls in gate.batches if len({call.shapes for call in calls}) > 1]
    assert len(gate.batches) < 40 and len(mixed) < 8


def test_map_does_not_hold_back_a_slow_source(build):
    asked = []

    def camera():
        while True:
            time.sleep(0.03)
            asked.append(1)
            yield noise(1, 32)

    with trtflow.load(build(graphs.dense(), RANGE)) as engine:
        for count, _ in zip(range(1, 4), engine.map(camera()), strict=False):
            assert len(asked) <= count + 1


def test_every_thread_gets_its_own_answer(build):
    requests = [sentence(1 + seed % 32, 1 + seed % 3, seed) for seed in range(48)]
    with trtflow.load(build(graphs.embedding(), *TEXT)) as engine, ThreadPoolExecutor(48) as pool:
        right = [answer(each)["y"] for each in requests]
        errors = pool.map(
            lambda i: error(engine(requests[i % 48])["y"], right[i % 48]), range(3000)
        )
        assert max(errors) < 5e-3


def test_the_benchmark_times_many_callers():
    words = [graphs.dense(), RANGE, "backend=onnxruntime", "benchmark.callers=[1,6]", *QUICK]
    result = run(*words)
    assert [(load.callers, load.shapes) for load in result.benchmark.loads] == [
        (count, {"x": (1, 32)}) for count in (1, 6)
    ]
    load = result.benchmark.loads[1]
    assert metrics(result)["callers6.throughput"] == load.throughput > 0
    assert metrics(result)["callers6.latency_ms.p99"] == load.latency_ms.p99
    report = run("pipeline=report", f"run={result.folder}")
    assert "Many callers" in (report.folder / "report.html").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("is_sealed", [False, True])
def test_kernels_travel_with_the_engine(is_sealed, monkeypatch):
    if is_sealed:
        monkeypatch.setenv("TRTFLOW_ENCRYPTION_KEY", "k" * 32)
    result = run(graphs.dense(), "+dims.batch=[1,2,4]")
    if result.engine.library.startswith("TensorRT "):
        pytest.skip("standard TensorRT compiles its kernels in the build")
    assert result.status == "verified"
    assert {case.shapes["x"][0] for case in result.validation.cases} >= {1, 2, 4}
    run("pipeline=export", f"engine={result.folder}", "export.dir=repo")
    (shipped,) = Path("repo/model/1").glob("*.kernels")
    assert shipped.read_bytes().startswith(b"trtflow-aes") == is_sealed
    assert shipped.stat().st_size > 1000
    with trtflow.load("repo/model/1", kernel_cache="k") as engine:
        assert all(is_right(engine(noise(rows, 32)), noise(rows, 32)) for rows in (1, 2, 3, 4))
    assert not list(Path("k").glob("*"))  # nothing was compiled
    shipped.write_bytes(shipped.read_bytes()[:-1])
    with pytest.warns(UserWarning, match="checksum"), trtflow.load("repo/model/1") as engine:
        assert is_right(engine(noise(3, 32)), noise(3, 32))
    kernels_path(result.engine.path).unlink()
    again = run("pipeline=verify", f"engine={result.folder}", "~stages.benchmark")
    assert json.loads(Path(f"{again.engine.path}.json").read_text())["kernels"]["gpu"]
    assert kernels_path(again.engine.path).exists()


@pytest.mark.gpu
def test_another_tools_plan_is_never_padded():
    plan = run("pipeline=build", graphs.centred(), RANGE).engine.path.read_bytes()
    with trtflow.load(plan) as engine:
        assert not engine.pads(noise(3, 8)) and is_right(engine(noise(3, 8)), noise(3, 8))


@pytest.mark.gpu
def test_a_call_that_compiles_holds_up_no_other():
    path = run("pipeline=build", graphs.dense(), RANGE, "~stages.batching").engine.path
    x = noise(4, 32)
    with trtflow.load(path) as engine, ThreadPoolExecutor(12) as pool:
        with engine.native.lock:  # as a compilation does
            engine.native.compiling.set()
            new = [pool.submit(engine, noise(rows, 32)) for rows in (3, 5, 6, 7)]
            assert all(is_right(got, x) for got in pool.map(engine, [x] * 200, timeout=20))
            assert not any(future.done() for future in new)
        assert is_right(new[0].result(30), noise(3, 32))


def test_an_interrupt_at_any_function_call_costs_no_lane():
    path = run("pipeline=build", "backend=onnxruntime", graphs.dense(), RANGE).engine.path
    with trtflow.load(path) as engine:
        x, lanes = noise(1, 32), engine._lanes._free
        engine(x)
        for moment in range(200):
            countdown = iter(range(moment, -99, -1))

            def interrupt(frame, event, _, countdown=countdown):
                if event in ("call", "c_return") and next(countdown, None) == 0:
                    raise KeyboardInterrupt

            with suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)
                engine(x)
                sys.setprofile(None)
            assert engine._lanes._free == lanes


def test_usual_mistakes_with_an_engine_are_named():
    path = run("pipeline=build", "backend=onnxruntime", graphs.dense(), RANGE).engine.path
    with trtflow.load(path) as engine:
        with pytest.raises(trtflow.TrtflowError, match="but the engine takes 2 axes"):
            engine(noise(32))
        with pytest.raises(trtflow.TrtflowError, match="asarray"):
            engine([[0.1] * 32])
        with pytest.raises(TypeError, match="in each process"):
            pickle.dumps(engine)
