"""`pipeline=tune` with batch [1,8,32], beside Polygraphy's default conversion in its runner.

    python benchmarks/tune.py FOLDER resnet50 bert vit mixer [--sweep]

With --sweep, also beside the best engine of a plain precision sweep.
"""

import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from calls import TrtRunner, sample
from models import export
from polygraphy.backend.trt import (
    CreateConfig,
    Profile,
    engine_from_network,
    network_from_onnx_path,
)
from timing import medians

import trtflow
from trtflow.backends import gpu


def compare(folder, name):
    model = export(name, folder)
    np.savez(folder / f"{name}.npz", **sample(name, 16))
    words = [f"model={model}", "+dims.batch=[1,8,32]", f"data={folder / name}.npz"]
    words.append(f"output_dir={folder}/tuned-{name}")
    start = time.perf_counter()
    result = trtflow.run(["pipeline=tune", *words], quiet=True)
    print(f"{name}: tuned in {time.perf_counter() - start:.0f} s")
    for key, value in result.description.facts.items():
        if key.startswith(("trial", "winner")):
            print(f"    {key}: {value}")
    profile = Profile()
    for key, array in sample(name, 1).items():
        profile.add(key, *((batch, *array.shape[1:]) for batch in (1, 8, 32)))
    default = engine_from_network(
        network_from_onnx_path(str(model)), CreateConfig(profiles=[profile])
    )
    with ExitStack() as stack:
        contenders = {"tuned": stack.enter_context(trtflow.load(result.engine.path))}
        contenders["Polygraphy"] = stack.enter_context(TrtRunner(default)).infer
        if "--sweep" in sys.argv:
            swept = trtflow.sweep(
                [*words, "precision=fp32,fp16,bf16", "benchmark.seconds=0.1"], quiet=True
            )
            contenders["best of a sweep"] = stack.enter_context(
                trtflow.load(swept.best.engine.path)
            )
        for batch in (1, 32):
            inputs = sample(name, batch)
            with gpu.find(0).quiet().working():
                for call in list(contenders.values()) * 12:
                    call(inputs)
            with gpu.find(0).quiet().alone():
                ms = medians(
                    {key: lambda call=call, x=inputs: call(x) for key, call in contenders.items()}
                )
            figures = (
                f"{key} {value:.3f} ms ({value / ms['tuned']:.2f} x)" for key, value in ms.items()
            )
            print(f"  batch {batch}:", ", ".join(figures), flush=True)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        if name != "--sweep":
            compare(Path(sys.argv[1]), name)
