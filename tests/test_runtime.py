"""Calling engines. What doesn't depend on the GPU also runs on the onnxruntime backend."""

import gc
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import graphs
import trtflow
from conftest import run
from graphs import answer, error, noise
from trtflow.artifacts import Engine, Library
from trtflow.records.manifest import open_engine, write_manifest

gpu = pytest.mark.gpu
RANGE = "+dims.batch=[1,4,8]"


def plan(*words):
    return run("pipeline=build", *words).engine.path


def right(got, x):
    return error(got["y"], answer({"x": x})["y"]) < 5e-3


def test_describes_itself(build):
    with trtflow.load(build(graphs.dense(), RANGE)) as engine:
        described = [
            (t.name, t.mode, t.dtype, t.shape, t.bytes_per_component) for t in engine.tensors
        ]
        assert described == [
            ("x", "input", "float32", (-1, 32), 4),
            ("y", "output", "float32", (-1, 24), 4),
        ]
        assert (engine.profiles[0]["x"].min, engine.profiles[0]["x"].max) == ((1, 32), (8, 32))
        assert engine.name and engine.library.version


def test_wrong_calls_raise_and_the_next_one_is_right(build):
    with trtflow.load(build(graphs.dense(), RANGE)) as engine:
        x = noise(4, 32)
        for inputs, message in [
            ({"x": noise(9, 32)}, "1x32 to 8x32"),
            ({"x": noise(32)}, "takes 2 axes"),
            ({"X": x}, 'Did you mean "x"'),
            ({"x": x, "more": x}, "more"),
            ({}, "missing input: x"),
            ({"x": x.astype(np.float64)}, "float64"),
            ({"x": x.astype(np.int32)}, "int32"),
        ]:
            with pytest.raises(ValueError, match=message):
                engine(inputs)
            assert right(engine(x), x)
    with pytest.raises(trtflow.TrtflowError, match="closed"):
        engine(x)


def test_shared_dimension_must_agree(build):
    with trtflow.load(build(graphs.pair(), RANGE)) as engine:
        with pytest.raises(ValueError, match='"batch" is 4'):
            engine({"p": noise(4, 6), "q": noise(1, 6)})
        inputs = {"q": noise(2, 6), "p": noise(2, 6, seed=1)}
        np.testing.assert_allclose(engine(inputs)["z"], answer(inputs)["z"], rtol=1e-5)


def test_any_layout_and_exact_casts(build):
    with trtflow.load(build(graphs.dense(), RANGE)) as engine:
        x = noise(8, 32).astype(np.float16).astype(np.float32)
        for given in (np.asfortranarray(x), x.astype(">f4"), x.astype(np.float16), x[::-2]):
            assert right(engine(given), np.ascontiguousarray(given, np.float32))


def test_empty_batch(build):
    with trtflow.load(build(graphs.dense(), "+dims.batch=[0,4,8]")) as engine:
        for _ in range(6):
            assert engine(noise(0, 32))["y"].shape == (0, 24)


def test_shape_tensor(build):
    words = ["shapes.min=size:1x4", "shapes.opt=size:2x4", "shapes.max=size:5x4"]
    with trtflow.load(build(graphs.stretch(), *words)) as engine:
        x = noise(1, 4)
        for rows in (2, 5, 1, 2, 2):
            assert np.array_equal(engine({"x": x, "size": [rows, 4]})["y"], x.repeat(rows, 0))
        with pytest.raises(ValueError, match="1x4 to 5x4"):
            engine({"x": x, "size": [6, 4]})


def test_output_size_depends_on_the_data(build):
    with trtflow.load(build(graphs.prefix())) as engine:
        for best in (3, 7, 1, 0, 5):
            x = np.eye(8, dtype=np.float32)[best : best + 1] + 1
            assert np.array_equal(engine(x)["y"], x[:, :best])


@pytest.mark.parametrize("width", [8, 2**15, 2**19])
def test_outputs_outlive_later_calls_and_the_engine(build, width):
    model = graphs.write(f"(float[4,{width}] x) => (float[4,{width}] y) {{ y = Neg(x) }}")
    inputs = [noise(4, width) + index for index in range(24)]
    inputs[1] = np.asfortranarray(inputs[1])
    with trtflow.load(build(model)) as engine:
        outputs = [engine(x)["y"] for x in inputs]
    del engine
    gc.collect()
    assert all(np.array_equal(y, -x) for x, y in zip(inputs, outputs, strict=True))


def test_map_keeps_order_and_lets_the_buffer_be_refilled(build):
    batches = [noise(1 + index % 8, 32, seed=index) for index in range(60)]
    buffer = np.empty((8, 32), np.float32)

    def refilled():
        for batch in batches:
            buffer[: len(batch)] = batch
            yield buffer[: len(batch)]
        yield noise(9, 32)

    got = []
    with (
        trtflow.load(build(graphs.dense(), RANGE)) as engine,
        pytest.raises(ValueError, match="range"),
    ):
        for outputs in engine.map(refilled()):
            got.append(outputs)
    assert all(right(outputs, x) for outputs, x in zip(got, batches, strict=True))


def test_threads(build):
    inputs = [noise(1 + index % 8, 32, seed=index) for index in range(32)]
    with trtflow.load(build(graphs.dense(), RANGE)) as engine, ThreadPoolExecutor(8) as pool:
        expected = [answer({"x": x})["y"] for x in inputs]
        errors = pool.map(
            lambda i: error(engine(inputs[i % 32])["y"], expected[i % 32]), range(4000)
        )
        assert max(errors) < 5e-3


def test_picks_the_tightest_profile(build):
    profiles = "profiles=[{dims:{batch:[1,8,32]}},{dims:{batch:[1,2,4]}},{dims:{batch:1}}]"
    with trtflow.load(build(graphs.dense(), profiles)) as engine:
        assert [engine.profile_for(((rows, 32),)) for rows in (1, 3, 9)] == [2, 1, 0]
        assert all(right(engine(x), x) for x in (noise(rows, 32) for rows in (1, 3, 9, 1, 32)))


def test_each_incompatibility_has_its_message():
    path = plan(graphs.dense(), RANGE)
    whole, manifest = path.read_bytes(), open_engine(path).manifest
    for content, changes, message in [
        (whole[:-10], {}, "cut short"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), {}, "checksum"),
        (
            whole,
            {"library": replace(manifest.library, version="0.9.1.2")},
            r"pip install tensorrt.*==0\.9\.1\.2",
        ),
        (whole, {"format": 99}, "Upgrade trtflow"),
    ]:
        path.write_bytes(content)
        write_manifest(Engine(path, replace(manifest, **changes)))
        with pytest.raises(trtflow.TrtflowError, match=message):
            trtflow.load(path)
    with pytest.raises(trtflow.TrtflowError, match="not a TensorRT plan"):
        trtflow.load("m.onnx")
    if manifest.library.name == "rtx":
        with pytest.raises(trtflow.TrtflowError, match="cut short"):
            trtflow.load(whole[:-10])
        write_manifest(Engine(path, replace(manifest, library=Library("standard", "10.1.0"))))
        with pytest.raises(trtflow.TrtflowError, match=r"pip install tensorrt==10\.1\.0"):
            trtflow.load(path)


@pytest.mark.no_gpu
def test_missing_driver():
    with pytest.raises(trtflow.TrtflowError, match="nvidia-smi"):
        trtflow.load(plan(graphs.dense(), RANGE))


@gpu
def test_another_gpu():
    path = plan(graphs.dense(), RANGE)
    write_manifest(Engine(path, replace(open_engine(path).manifest, target_gpus=("sm61",))))
    with pytest.raises(trtflow.TrtflowError, match="built for sm61"):
        trtflow.load(path)
    with pytest.raises(trtflow.TrtflowError, match="no GPU 99"):
        trtflow.load(path, device=99)


def test_loading_imports_no_heavy_library():
    script = f"""
import contextlib, json, sys, trtflow
with contextlib.suppress(trtflow.TrtflowError):
    trtflow.load({str(plan(graphs.dense(), RANGE))!r})
print(json.dumps([name for name in ("hydra", "mlflow", "onnx", "onnx_ir") if name in sys.modules]))
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == []


@gpu
def test_bytes_with_no_manifest_and_serializing_again():
    x = noise(3, 32)
    with trtflow.load(plan(graphs.dense(), RANGE).read_bytes()) as engine:
        assert engine.manifest is None and engine.profiles[0]["x"].opt == (4, 32)
        again = engine.serialize()
    with trtflow.load(again) as engine:
        assert right(engine(x), x)
    with trtflow.load(plan(graphs.pair(), RANGE).read_bytes()) as engine, pytest.raises(ValueError):
        engine({"p": noise(4, 6), "q": noise(3, 6)})


@gpu
def test_graphs_stay_within_their_bound_and_go_to_the_busiest_shape():
    path = plan(graphs.dense(), "+dims.batch=[1,4,64]", "~stages.batching")
    with trtflow.load(path, max_graphs=3) as engine:
        for turn in range(2000):
            engine(noise(1 + turn % 63, 32))
            assert engine.cached["graphs"] <= 3
        x, deadline, graph = noise(64, 32), time.monotonic() + 20, None
        while graph is None and time.monotonic() < deadline:
            with engine.slot(x, None) as slot:
                graph = slot.graph
        assert graph and engine.cached["graphs"] == 3 and right(engine(x), x)


@gpu
def test_kernels_are_kept(work):
    path = plan(graphs.dense(), RANGE)
    with trtflow.load(path, kernel_cache=work / "k") as engine:
        compiles_at_load = engine.library.name == "rtx"
    saved = list((work / "k").glob("*"))
    assert len(saved) == compiles_at_load
    for file in saved:
        file.write_bytes(file.read_bytes()[:100])
    with trtflow.load(path, kernel_cache=work / "k") as engine:
        assert right(engine(noise(2, 32)), noise(2, 32))


@gpu
@pytest.mark.parametrize(
    "words", [["+dims.batch=4"], ["+dims.batch=[1,5,10]"], [RANGE, "~stages.batching"]]
)
def test_torch_arrays_are_in_order_with_their_stream(words):
    torch = pytest.importorskip("torch")
    side, other = torch.cuda.Stream(), torch.cuda.Stream()
    with trtflow.load(plan(graphs.dense(), *words)) as engine:
        for turn in range(60):
            x = noise(4, 32, seed=turn)
            with torch.cuda.stream(side if turn % 2 else torch.cuda.default_stream()):
                source = torch.from_numpy(x).cuda()
                given = torch.zeros(4 * 32 + 1, device="cuda")[turn % 3 // 2 :][:128].view(4, 32)
                torch.cuda._sleep(2_000_000)  # the engine must wait for the copy behind this
                given.copy_(source)
                y = engine(
                    {"x": given.t().contiguous().t() if turn % 7 == 0 else given},
                    stream=other if turn % 5 == 0 else None,
                )["y"]
                given.zero_()
                assert y.is_cuda and right({"y": y.cpu().numpy()}, x)
        with pytest.raises(ValueError, match="float64"):
            engine(source.double())
        assert right(engine(torch.from_numpy(x), stream=side), x)


@gpu
def test_two_threads_default_streams_do_not_share_a_slot_unordered():
    cupy = pytest.importorskip("cupy")
    spin = (
        'extern "C" __global__ void f() { for (auto t = clock64(); clock64() < t + 200000000;); }'
    )
    delay, stream = cupy.RawKernel(spin, "f"), cupy.cuda.Stream.ptds

    def call(x, is_slow):
        with stream:
            given = cupy.asarray(x)
            stream.synchronize()
            if is_slow:
                delay((1,), (1,), ())
            return engine(given)["y"], given, stream.record()

    with trtflow.load(plan(graphs.dense(), "+dims.batch=4")) as engine:
        with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
            slow = one.submit(call, noise(4, 32), True).result()
            quick = other.submit(call, noise(4, 32, seed=1), False).result()
            quick[2].synchronize()
            assert slow[2].done
        assert right({"y": slow[0].get()}, noise(4, 32))


@gpu
def test_a_call_without_a_graph_does_not_wait_on_the_default_stream():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(noise(3, 32)).cuda()
    with trtflow.load(plan(graphs.dense(), RANGE, "~stages.batching"), max_graphs=0) as engine:
        engine(x)
        torch.cuda._sleep(1_000_000_000)
        y = engine(x)["y"]
        assert not torch.cuda.current_stream().query()
        assert right({"y": y.cpu().numpy()}, noise(3, 32))


@gpu
def test_cupy_arrays_beside_host_ones():
    cupy = pytest.importorskip("cupy")
    with trtflow.load(plan(graphs.pair(), RANGE)) as engine, cupy.cuda.Stream(non_blocking=True):
        for rows in [4, 3, 8, 5] * 5:
            inputs = {"p": noise(rows, 6), "q": noise(rows, 6, seed=1)}
            z = engine({"p": cupy.asarray(inputs["p"]), "q": inputs["q"]})["z"]
            np.testing.assert_allclose(z.get(), answer(inputs)["z"], rtol=1e-5)
    with trtflow.load(plan(graphs.prefix())) as engine:
        assert engine(cupy.arange(8, dtype="float32")[None])["y"].tolist() == [list(range(7))]


@gpu
@pytest.mark.parametrize("strategy", ["static", "on_profile_change", "user_managed"])
def test_expert_context(strategy):
    torch = pytest.importorskip("torch")
    x, stream = noise(3, 32), torch.cuda.Stream()
    given, y = torch.from_numpy(x).cuda(), torch.empty(3, 24, device="cuda")
    torch.cuda.synchronize()
    with trtflow.load(plan(graphs.dense(), RANGE)) as engine, engine.context(strategy) as context:
        assert context.allocation_strategy == strategy
        with pytest.raises(ValueError, match="9x32"):
            context.set_input_shape("x", (9, 32))
        context.set_input_shape("x", (3, 32))
        assert context.get_tensor_shape("y") == (3, 24)
        with pytest.raises(trtflow.TrtflowError):
            context.enqueue(stream)
        context.set_tensor_address("x", given.data_ptr())
        context.set_tensor_address("y", y.data_ptr())
        assert context.get_tensor_address("y") == y.data_ptr()
        if strategy == "user_managed":
            memory = torch.empty(context.device_memory_size() + 1, dtype=torch.uint8, device="cuda")
            context.set_device_memory(memory.data_ptr(), memory.numel())
        context.enqueue(stream)
        stream.synchronize()
    assert right({"y": y.cpu().numpy()}, x)
