"""Twelve ResNet-50 variants, built and validated, beside `polygraphy run --trt --onnxrt`.

    python benchmarks/sweeps.py FOLDER

Polygraphy's fp16 variants get a model that is converted beforehand, outside its time. It checks
one shape of each engine; trtflow checks min, opt and max, and by default adds the sizes that calls are
padded to. Two more contenders show the limit, as twelve processes of TensorRT's own API with no
reference and no padded sizes. The floor only loads the finished plans and runs each once, at opt.
"TensorRT alone" builds its plan first.

The driver keeps compiled kernels outside the output folder. Each contender has such a cache of its
own, and runs first with it empty, and then with it filled.

Last comes the sweep a second time in its folder, beside Polygraphy one variant after another. Its limit
is "MLflow alone", which imports MLflow as trtflow does, and logs the same runs without their files.
"""

import itertools
import sys
import tempfile
from pathlib import Path

from timing import POLYGRAPHY, TRTFLOW, commands

import trtflow

RANGES = [(1, 1, 1), (8, 8, 8), (32, 32, 32), (1, 1, 32), (1, 8, 32), (1, 32, 32)]
IMPORTS = """
import sys, tensorrt_rtx as trt
from cuda.bindings import driver as cu
logger = trt.Logger()
"""
READ = """
plan = open(sys.argv[1], "rb").read()
"""
BUILD = """
builder = trt.Builder(logger)
network, config = builder.create_network(0), builder.create_builder_config()
parser, profile = trt.OnnxParser(network, logger), builder.create_optimization_profile()
assert parser.parse_from_file(sys.argv[1])
profile.set_shape("x", *[(int(batch), 3, 224, 224) for batch in sys.argv[2:]])
config.add_optimization_profile(profile)
plan = builder.build_serialized_network(network, config)
"""
RUN = """
engine = trt.Runtime(logger).deserialize_cuda_engine(plan)
context = engine.create_execution_context()
context.set_input_shape("x", engine.get_tensor_profile_shape("x", 0)[1])
assert context.execute_v2([int(cu.cuMemAlloc(2**25)[1]) for _ in "xy"])
"""
RECORD = """
import sys
from trtflow.sources import mlflow_worker
mlflow_worker.prepare()
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
client = MlflowClient(f"sqlite:///{sys.argv[1]}/mlflow.db")
experiment = client.get_experiment_by_name("trtflow").experiment_id
for data in (run.data for run in client.search_runs([experiment], max_results=13)):
    run_id = client.create_run(experiment).info.run_id
    metrics = [Metric(*each, 0, 0) for each in data.metrics.items()]
    tags = [RunTag(*each) for each in data.tags.items()]
    client.log_batch(run_id, metrics, [Param(*each) for each in data.params.items()], tags)
    client.set_terminated(run_id)
"""


def again(sweep, output_dir):
    sweep = [*sweep, f"output_dir={output_dir}"]
    commands("trtflow, again", [sweep])
    commands("trtflow, again, without MLflow", [[*sweep, "tracking.enabled=false"]])
    commands("MLflow alone", [[sys.executable, "-c", RECORD, output_dir]])


def polygraphy(model, bounds):
    command = [*POLYGRAPHY, "run", model, "--trt", "--onnxrt", "--strongly-typed"]
    flags = ("trt-min", "trt-opt", "trt-max", "input")
    for flag, batch in zip(flags, (*bounds, bounds[1]), strict=True):
        command += [f"--{flag}-shapes", f"x:[{batch},3,224,224]"]
    return [*command, "--atol", "10", "--rtol", "1"]


def main(folder):
    model, work = folder / "resnet50.onnx", Path(tempfile.mkdtemp(dir=folder))
    if not model.exists():
        from models import export

        export("resnet50", folder)
    words = [f"model={model}", "precision=fp16", "+dims.batch=1", "backend=onnxruntime"]
    words += ["pipeline=build", f"output_dir={work}/half", "tracking.enabled=false"]
    half = trtflow.run(words, quiet=True).engine.path
    variants = list(itertools.product((model, half), RANGES))
    peers = [polygraphy(*each) for each in variants]
    bare = [
        [sys.executable, "-c", IMPORTS + BUILD + RUN, path, *bounds] for path, bounds in variants
    ]
    batches = ",".join(f"[{low},{opt},{high}]" for low, opt, high in RANGES)
    ours = [*TRTFLOW, "-m", f"model={model}", "precision=fp32,fp16", f"+dims.batch={batches}"]
    ours.append("~stages.benchmark")

    def timed(who, what, every):
        commands(f"{who}, {what}", every, 12, CUDA_CACHE_PATH=str(work / who))

    for state in ("empty", "filled"):
        timed("trtflow", f"driver's cache {state}", [[*ours, f"output_dir={work / state}"]])
        timed("Polygraphy", f"at once, driver's cache {state}", peers)
        alike = [*ours, "~stages.batching", "~stages.precompile", f"output_dir={work / state}-2"]
        timed("trtflow without padded sizes", f"driver's cache {state}", [alike])
        timed("TensorRT alone", f"driver's cache {state}", bare)
        plans = (work / f"{state}-2").glob("2*/*/*/model.engine")
        floor = [[sys.executable, "-c", IMPORTS + READ + RUN, plan] for plan in plans]
        timed("the floor", f"{len(floor)} plans, driver's cache {state}", floor)
    again(ours, work / "filled")
    commands("Polygraphy, one after another", peers, CUDA_CACHE_PATH=str(work / "Polygraphy"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
