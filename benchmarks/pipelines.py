"""Every pipeline from the command line, with MLflow on, beside Polygraphy where it does the same.

    python benchmarks/pipelines.py FOLDER MODEL.onnx ...

Each model has one input, `x`, of 3x224x224 images, and is built in fp32 for a batch of 1. A pipeline
that builds starts from an empty folder. Without a GPU, those that need one use ONNX Runtime.
single.py times `inspect`.
"""

import sys
import tempfile
import time
from pathlib import Path

from timing import POLYGRAPHY, TRTFLOW, commands

import trtflow
from trtflow.system import gpu

SHAPES = [word for c in ("min", "opt", "max") for word in (f"--trt-{c}-shapes", "x:[1,3,224,224]")]


def main(work, model):
    def ours(title, *words, folder="runs"):
        commands(f"  {title}", [[*TRTFLOW, *words, f"output_dir={work / folder}"]])

    def peer(*words):
        # Its own cache of compiled kernels, so that neither side gains from coming second.
        commands("    Polygraphy", [[*POLYGRAPHY, *words]], CUDA_CACHE_PATH=str(work / "kernels"))

    print(model.name)
    built = [f"model={model}", "+dims.batch=1"]
    ours("build", "pipeline=build", *built, folder="build")
    peer("convert", model, "--convert-to=trt", "-o", work / "peer.engine", *SHAPES)
    built += [] if gpu.all_gpus() else ["backend=onnxruntime"]
    ours("default", *built)
    if gpu.all_gpus():
        peer("run", model, "--trt", "--onnxrt", "--atol=10", *SHAPES, "--input-shapes", SHAPES[1])
    (run,) = work.glob("runs/2*/*")
    ours("default, again", *built)
    ours("verify", "pipeline=verify", f"engine={run}")
    ours("reproduce", "pipeline=reproduce", f"run={run}")
    ours("export", "pipeline=export", f"engine={run}")
    ours("register", "pipeline=register", f"engine={run}", "register=timed@best")
    ours("gate", "pipeline=gate", f"run={run}", "baseline=models:/timed@best")
    ours("report", "pipeline=report")
    ours("upload", "pipeline=upload", f"run={run}", folder="elsewhere")
    for title in ("trtflow.run, cached", "trtflow.run, once more"):
        start = time.perf_counter()
        trtflow.run([*built, "~stages.benchmark", f"output_dir={work}/runs"], quiet=True)
        print(f"  {title}: {time.perf_counter() - start:.1f} s")
    for title in ("trtflow.load", "trtflow.load, again"):
        start = time.perf_counter()
        trtflow.load(run, kernel_cache=work / "loads").close()
        print(f"  {title}: {time.perf_counter() - start:.2f} s", flush=True)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        main(Path(tempfile.mkdtemp(dir=sys.argv[1])).absolute(), Path(name).absolute())
