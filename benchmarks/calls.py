"""Time calls of fp16 engines beside the peers and the hardware's limit, in one run.

    python benchmarks/calls.py FOLDER resnet50 bert

Needs a GPU, torch, polygraphy and onnxruntime-ep-nv-tensorrt-rtx==0.4.0. FOLDER gets the models.
The variable BATCHES chooses the batch sizes.
"""

import itertools
import os
import sys
import time
from pathlib import Path

os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_nv_tensorrt_rtx as provider
import tensorrt_rtx as trt
import torch
from cuda.bindings import driver as cu
from models import export, sample
from polygraphy.backend.trt import TrtRunner, engine_from_bytes
from polygraphy.logger import G_LOGGER
from timing import medians

import trtflow

G_LOGGER.module_severity = G_LOGGER.ERROR
ort.set_default_logger_severity(4)
ort.register_execution_provider_library(provider.get_ep_name(), provider.get_library_path())


def independent_gpu_ms(plan, inputs):
    """TensorRT's own API, with PyTorch's graph and events: none of trtflow's code."""
    engine = trt.Runtime(trt.Logger(trt.Logger.ERROR)).deserialize_cuda_engine(plan)
    context, stream, graph = (
        engine.create_execution_context(),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    tensors = {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}
    for name, tensor in tensors.items():
        context.set_input_shape(name, tuple(tensor.shape))
    tensors["y"] = torch.empty(tuple(context.get_tensor_shape("y")), device="cuda")
    for name, tensor in tensors.items():
        context.set_tensor_address(name, tensor.data_ptr())
    assert context.execute_async_v3(stream.cuda_stream)
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        context.execute_async_v3(stream.cuda_stream)
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    for _ in range(2):
        start.record()
        for _ in range(200):
            graph.replay()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 200, tensors["y"].nbytes


def fastest_copies(inputs, out_bytes):
    """Each way of moving these bytes alone, from a NumPy array and back to one."""
    source = np.concatenate([array.reshape(-1).view(np.uint8) for array in inputs.values()])
    size, stream = source.size, torch.cuda.Stream().cuda_stream
    device = torch.empty(max(size, out_bytes), dtype=torch.uint8, device="cuda")
    pinned = torch.empty(len(device), dtype=torch.uint8, pin_memory=True)
    there, here, staging, view = (
        device.data_ptr(),
        source.ctypes.data,
        pinned.data_ptr(),
        torch.from_numpy(source),
    )

    def send(address, start=0, end=size):
        cu.cuMemcpyHtoDAsync(there + start, address + start, end - start, stream)

    def staged():
        pinned.numpy()[:size] = source
        send(staging)

    def threads(pieces):
        edges = np.linspace(0, size, pieces + 1, dtype=int).tolist()
        for start, end in itertools.pairwise(edges):
            pinned[start:end].copy_(view[start:end])  # PyTorch's native thread pool
            send(staging, start, end)

    def registered():
        cu.cuMemHostRegister(here, size, 0)
        send(here)
        cu.cuStreamSynchronize(stream)
        cu.cuMemHostUnregister(here)

    ways = {
        "pageable": lambda: send(here),
        "staged": staged,
        "threads": lambda: threads(1),
        "threads in 4": lambda: threads(4),
        "registered": registered,
        "out": lambda: cu.cuMemcpyDtoHAsync(staging, there, out_bytes, stream),
    }
    found = {}
    for name, way in ways.items():
        found |= medians({name: lambda way=way: (way(), cu.cuStreamSynchronize(stream))}, 1, 0.05)
    return found.pop("out"), found


def provider_session(path, *corners, cuda_graph=True):
    """`corners` are inputs at min, opt and max."""
    settings = {
        f"nv_profile_{corner}_shapes": ",".join(
            f"{name}:{'x'.join(map(str, array.shape))}" for name, array in inputs.items()
        )
        for corner, inputs in zip(("min", "opt", "max"), corners, strict=True)
    }
    options = ort.SessionOptions()
    devices = [each for each in ort.get_ep_devices() if each.ep_name == provider.get_ep_name()]
    options.add_provider_for_devices(
        devices, settings | {"enable_cuda_graph": str(int(cuda_graph))}
    )
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ort.InferenceSession(str(path), options)


def cell(folder, name, batch):
    inputs = sample(name, batch)
    np.savez(folder / f"{name}.npz", **sample(name, 2))
    common = [f"model={export(name, folder)}", f"+dims.batch={batch}", "precision=fp16"]
    common += [
        f"data={folder / name}.npz",
        f"output_dir={folder}/outputs",
        "tracking.enabled=false",
    ]
    result = trtflow.run([*common, "benchmark.seconds=0.4"], quiet=True)
    graph = trtflow.run([*common, "pipeline=build", "backend=onnxruntime"], quiet=True).engine.path
    plan, gpu = result.engine.path.read_bytes(), result.benchmark.main.gpu_ms.median
    independent, out_bytes = independent_gpu_ms(plan, inputs)
    out, ways_in = fastest_copies(inputs, out_bytes)
    limit = gpu + min(ways_in.values()) + out
    session = provider_session(graph, inputs, inputs, inputs)
    on_gpu = {key: torch.from_numpy(array).cuda() for key, array in inputs.items()}
    with trtflow.load(result.engine.path) as engine, TrtRunner(engine_from_bytes(plan)) as runner:
        assert np.allclose(engine(inputs)["y"], runner.infer(inputs)["y"], atol=1e-2, rtol=1e-2)
        session.run(None, inputs)
        stream = torch.cuda.current_stream()
        ms = medians(
            {
                "trtflow": lambda: engine(inputs),
                "GPU arrays": lambda: (engine(on_gpu), stream.synchronize()),
                "Polygraphy": lambda: runner.infer(inputs),
                "provider": lambda: session.run(None, inputs),
            }
        )
        for count in (20, 300):
            start = time.perf_counter()
            for _ in engine.map(itertools.repeat(inputs, count)):
                pass
            ms["map"] = (time.perf_counter() - start) / count * 1e3
            start = time.perf_counter()
            for _ in range(count):
                engine(on_gpu)
            stream.synchronize()
            ms["GPU arrays, queued"] = (time.perf_counter() - start) / count * 1e3
    print(f"{name} batch {batch}: GPU {gpu:.3f} (independent {independent:.3f}), limit {limit:.3f}")
    print("   ", ", ".join(f"{key} {value:.3f}" for key, value in ms.items()))
    print(
        "    copies in:", ", ".join(f"{k} {v:.3f}" for k, v in ways_in.items()), f"; out {out:.3f}"
    )
    print(
        f"    {ms['trtflow'] / limit:.2f} x the limit; {ms['Polygraphy'] / ms['trtflow']:.2f} x Polygraphy;"
        f" {ms['provider'] / ms['trtflow']:.2f} x the provider; map at {gpu / ms['map']:.0%} of the GPU's rate",
        flush=True,
    )


if __name__ == "__main__":
    for name, batch in itertools.product(
        sys.argv[2:], map(int, os.environ.get("BATCHES", "1,32").split(","))
    ):
        cell(Path(sys.argv[1]), name, batch)
