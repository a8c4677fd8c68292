"""Wrong answers and GPU time in TensorRT's own API, for its own plan and for trtflow's.

    python benchmarks/races.py FOLDER [MODEL]

Each plan runs 200 times in a CUDA graph, with two inputs in turn. Needs TensorRT-RTX, torch and timm.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import tensorrt_rtx as trt

import trtflow
from trtflow.artifacts import Network
from trtflow.backends.tensorrt.races import racing_kernels

LOGGER = trt.Logger(trt.Logger.ERROR)
IMAGE, RUNS = (3, 224, 224), 200


def keep(network: Network) -> None:
    """A stage: both plans are built from one converted graph."""
    shutil.copyfile(network.path, "converted.onnx")


def plain_plan(path, batches):
    builder = trt.Builder(LOGGER)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, LOGGER)
    assert parser.parse_from_file(str(path))
    profile = builder.create_optimization_profile()
    profile.set_shape("x", *((batch, *IMAGE) for batch in batches))
    config.add_optimization_profile(profile)
    return bytes(builder.build_serialized_network(network, config))


def measure(plan, inputs, expected):
    """How many runs were wrong, and the median ms of one."""
    import torch

    runtime = trt.Runtime(LOGGER)
    engine = runtime.deserialize_cuda_engine(plan)
    settings = engine.create_runtime_config()
    eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    settings.dynamic_shapes_kernel_specialization_strategy = eager
    context = engine.create_execution_context(settings)
    x, y = (torch.zeros(each[0].shape, device="cuda") for each in (inputs, expected))
    context.set_input_shape("x", x.shape)
    context.set_tensor_address("x", x.data_ptr())
    context.set_tensor_address("y", y.data_ptr())
    stream, graph, wrong, times = torch.cuda.Stream(), torch.cuda.CUDAGraph(), 0, []
    torch.cuda.synchronize()
    assert context.execute_async_v3(stream.cuda_stream)
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        assert context.execute_async_v3(stream.cuda_stream)
    for number in range(RUNS):
        x.copy_(torch.from_numpy(inputs[number % 2]))
        graph.replay()
        right = expected[number % 2]
        wrong += not np.linalg.norm(y.cpu().numpy() - right) < 0.004 * np.linalg.norm(right)
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(20):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 20)
    return wrong, float(np.median(times))


def samples(path, shape):
    """Two inputs that differ in scale, so that a stale value shows, and the model's outputs."""
    random, session = np.random.default_rng(0), onnxruntime.InferenceSession(path)
    inputs = [random.standard_normal(shape, np.float32) * scale for scale in (1, 0.5)]
    return inputs, [session.run(None, {"x": x})[0] for x in inputs]


def plans(path, precision, batches):
    words = [f"model={path}", f"precision={precision}", f"+dims.batch={list(batches)}"]
    words += ["pipeline=build", "+stages.keep._target_=races.keep", "tracking.enabled=false"]
    ours = trtflow.run([*words, "convert.scales=[normal]"], quiet=True).engine.path.read_bytes()
    return {"TensorRT's": plain_plan("converted.onnx", batches), "trtflow's": ours}


if __name__ == "__main__":
    import models

    path = models.export(sys.argv[2] if sys.argv[2:] else "resnet50", Path(sys.argv[1]).absolute())
    os.chdir(path.parent)
    for precision in ("fp32", "fp16"):
        for batches in ((1, 1, 1), (32, 32, 32), (1, 8, 32)):
            given = samples(path, (batches[0], *IMAGE))
            for name, plan in plans(path, precision, batches).items():
                wrong, ms = measure(plan, *given)
                found = f"{len(racing_kernels(plan))} racing kernels, {wrong} wrong, {ms:.3f} ms"
                print(f"{precision}, batch {batches}, {name}: {found}", flush=True)
