"""Twelve ResNet-50 variants, built and validated, beside `polygraphy run --trt --onnxrt`.

    python benchmarks/sweeps.py FOLDER [--serial]

Polygraphy's fp16 variants get a model that is converted beforehand, outside its time. It checks
one shape of each engine; trtflow checks min, opt and max.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trtflow
from trtflow.result import Result

RANGES = [(1, 1, 1), (8, 8, 8), (32, 32, 32), (1, 1, 32), (1, 8, 32), (1, 32, 32)]


def timed(commands, at_once):
    def run(command):
        # The driver's cache of compiled kernels would favour whoever comes second.
        with tempfile.TemporaryDirectory() as cache:
            variables = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1", "CUDA_CACHE_PATH": cache}
            done = subprocess.run(command, capture_output=True, text=True, env=variables)
        if done.returncode:
            print(
                "    exit status",
                done.returncode,
                *(done.stdout + done.stderr).strip().splitlines()[-8:-3],
            )

    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(run, commands))
    return time.perf_counter() - start


def polygraphy(model, bounds):
    command = [
        sys.executable,
        "-c",
        "from polygraphy.tools._main import main; exit(main())",
        "run",
        str(model),
    ]
    command += ["--trt", "--onnxrt", "--strongly-typed", "--atol", "10", "--rtol", "1"]
    for flag, batch in zip(
        ("trt-min", "trt-opt", "trt-max", "input"), (*bounds, bounds[1]), strict=True
    ):
        command += [f"--{flag}-shapes", f"x:[{batch},3,224,224]"]
    return command


def main(folder):
    model = folder / "resnet50.onnx"
    if not model.exists():
        from models import export

        export("resnet50", folder)
    output = Path(tempfile.mkdtemp(dir=folder))
    half = [
        f"model={model}",
        "precision=fp16",
        "+dims.batch=1",
        "pipeline=build",
        "backend=onnxruntime",
    ]
    half = trtflow.run([*half, f"output_dir={folder}/half", "tracking.enabled=false"], quiet=True)
    peers = [polygraphy(*each) for each in itertools.product((model, half.engine.path), RANGES)]
    batches = ",".join(f"[{low},{opt},{high}]" for low, opt, high in RANGES)
    ours = [sys.executable, "-m", "trtflow", "-m", f"model={model}", "precision=fp32,fp16"]
    ours += [f"+dims.batch={batches}", "~stages.benchmark", f"output_dir={output}"]
    for title in ("trtflow, from an empty folder", "trtflow, again"):
        print(f"{title}: {timed([ours], 1):.1f} s", flush=True)
        for number in (0, 4, 10):
            result = Result.read(max(output.glob(f"2*/*/{number}")))
            print(
                "   ",
                result.status,
                *(f"{stage.name} {stage.seconds:.2f}" for stage in result.stages),
            )
    print(f"Polygraphy, twelve at once: {timed(peers, 12):.1f} s", flush=True)
    if "--serial" in sys.argv:
        print(f"Polygraphy, one after another: {timed(peers, 1):.1f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
