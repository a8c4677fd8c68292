"""Twelve ResNet-50 variants, built and validated, beside `polygraphy run --trt --onnxrt`.

    python benchmarks/sweeps.py FOLDER [--again]

Polygraphy's fp16 variants get a model that is converted beforehand, outside its time. It checks
one shape of each engine; trtflow checks min, opt and max, and by default adds the sizes that calls are
padded to. The floor is what no tool can leave out: twelve processes that only load the finished plans,
without those sizes, and run each once, at opt.

The driver keeps compiled kernels outside the output folder. Each contender has such a cache of its
own, and runs first with it empty, and then with it filled.

With --again: the sweep a second time, beside Polygraphy one after another. That gets the driver's
cache as trtflow has filled it.
"""

import itertools
import sys
import tempfile
from pathlib import Path

from timing import POLYGRAPHY, TRTFLOW, commands

import trtflow

RANGES = [(1, 1, 1), (8, 8, 8), (32, 32, 32), (1, 1, 32), (1, 8, 32), (1, 32, 32)]
LOAD_AND_RUN = """
import sys, tensorrt_rtx as trt
from cuda.bindings import driver as cu
engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(open(sys.argv[1], "rb").read())
context = engine.create_execution_context()
context.set_input_shape("x", engine.get_tensor_profile_shape("x", 0)[1])
assert context.execute_v2([int(cu.cuMemAlloc(2**25)[1]) for _ in "xy"])
"""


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
    peers = [polygraphy(*each) for each in itertools.product((model, half), RANGES)]
    batches = ",".join(f"[{low},{opt},{high}]" for low, opt, high in RANGES)
    ours = [*TRTFLOW, "-m", f"model={model}", "precision=fp32,fp16", f"+dims.batch={batches}"]
    ours.append("~stages.benchmark")

    def timed(who, what, every):
        commands(f"{who}, {what}", every, 12, CUDA_CACHE_PATH=str(work / who))

    if "--again" in sys.argv:
        for what in ("from an empty folder", "again"):
            timed("trtflow", what, [[*ours, f"output_dir={work}/outputs"]])
        for number, peer in enumerate(peers):
            commands(f"Polygraphy, variant {number}", [peer], CUDA_CACHE_PATH=str(work / "trtflow"))
        return
    for state in ("empty", "filled"):
        timed("trtflow", f"driver's cache {state}", [[*ours, f"output_dir={work / state}"]])
        timed("Polygraphy", f"at once, driver's cache {state}", peers)
        alike = [*ours, "~stages.batching", "~stages.precompile", f"output_dir={work / state}-2"]
        timed("trtflow without padded sizes", f"driver's cache {state}", [alike])
        plans = (work / f"{state}-2").glob("2*/*/*/model.engine")
        floor = [[sys.executable, "-c", LOAD_AND_RUN, plan] for plan in plans]
        timed("the floor", f"{len(floor)} plans, driver's cache {state}", floor)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
