"""`pipeline=tune` with batch [1,8,32], beside Polygraphy's default conversion in its runner,
and beside the best engine of a plain precision sweep.

    python benchmarks/tune.py FOLDER resnet50 bert vit mixer mobilenet

Each search starts from an empty folder, and with the driver's kernel cache empty.
"""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from calls import TrtRunner
from models import export, sample
from polygraphy.backend.trt import (
    CreateConfig,
    Profile,
    engine_from_network,
    network_from_onnx_path,
)
from timing import TRTFLOW, commands, medians

import trtflow
from trtflow.records.result import Result


def polygraphy_default(name, model):
    profile = Profile()
    for key, array in sample(name, 1).items():
        profile.add(key, *((batch, *array.shape[1:]) for batch in (1, 8, 32)))
    network = network_from_onnx_path(str(model))
    return TrtRunner(engine_from_network(network, CreateConfig(profiles=[profile])))


def compare(folder, name):
    model, outputs = export(name, folder), Path(tempfile.mkdtemp(prefix=f"{name}-", dir=folder))
    np.savez(outputs / "samples.npz", **sample(name, 16))
    words = [f"model={model}", "+dims.batch=[1,8,32]", f"data={outputs}/samples.npz"]
    words.append(f"output_dir={outputs}")
    os.environ["CUDA_CACHE_PATH"] = str(outputs / "driver")
    commands(f"{name}, tuned", [[*TRTFLOW, "pipeline=tune", *words]])
    (result,) = outputs.glob("2*/*/result.json")
    for key, value in Result.read(result.parent).description.facts.items():
        print(f"    {key}: {value}")
    plain = ["precision=fp32,fp16,bf16", "validate.tolerance=0.01", "benchmark.seconds=0.1"]
    swept = trtflow.sweep([*words, *plain], quiet=True)
    with ExitStack() as stack:
        contenders = {
            "tuned": stack.enter_context(trtflow.load(result.parent)),
            "best of a sweep": stack.enter_context(trtflow.load(swept.best.engine.path)),
            "Polygraphy": stack.enter_context(polygraphy_default(name, model)).infer,
        }
        for batch in (1, 32):
            inputs = sample(name, batch)
            for call in list(contenders.values()) * 12:
                call(inputs)
            ms = medians({key: lambda c=call, x=inputs: c(x) for key, call in contenders.items()})
            figures = (f"{key} {t:.3f} ms ({t / ms['tuned']:.2f} x)" for key, t in ms.items())
            print(f"  batch {batch}:", ", ".join(figures), flush=True)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        compare(Path(sys.argv[1]), name)
