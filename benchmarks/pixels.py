"""From decoded uint8 images to ResNet-50's logits at batch 32, in fp16, with seeded weights.

    python benchmarks/pixels.py FOLDER

The engine that normalizes, beside NumPy's normalizing and Polygraphy's runner. Needs what calls.py does.
"""

import os
import sys
from pathlib import Path

import numpy as np
from calls import TrtRunner, engine_from_bytes
from models import export
from timing import medians

import trtflow

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def normalized(pixels):
    """The quickest of the usual spellings: two passes, with no temporary array."""
    scale, shift = (
        np.float32(each)[:, None, None] for each in (1 / 255 / np.array(STD), np.divide(MEAN, STD))
    )
    x = np.multiply(pixels.transpose(0, 3, 1, 2), scale, order="C")
    return np.subtract(x, shift, out=x)


def main():
    words = [f"model={export('resnet50', '.')}", "+dims.batch=32", "precision=fp16"]
    words += ["~stages.validate", "~stages.benchmark", "tracking.enabled=false"]
    plain = trtflow.run(words, quiet=True).engine.path
    words += ["preprocess.in_engine=true", f"preprocess.mean={MEAN}", f"preprocess.std={STD}"]
    ours = trtflow.run(words, quiet=True).engine.path
    pixels = np.random.default_rng(0).integers(0, 256, (32, 224, 224, 3), np.uint8)
    with (
        trtflow.load(ours) as engine,
        TrtRunner(engine_from_bytes(Path(plain).read_bytes())) as runner,
    ):
        calls = {
            "in the engine": lambda: engine(pixels)["y"],
            "NumPy and Polygraphy": lambda: runner.infer({"x": normalized(pixels)})["y"],
            "NumPy alone": lambda: normalized(pixels),
        }
        got, right, _ = (call() for call in calls.values())
        print(f"they differ by {np.linalg.norm(got - right) / np.linalg.norm(right):.4f}")
        for name, ms in medians(calls, seconds=0.15).items():
            print(f"{name}: {ms:.2f} ms")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    main()
