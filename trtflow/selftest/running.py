"""Running one check. This is done in a worker, since a faulty library can crash or hang."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from trtflow.artifacts import Shape
from trtflow.entry.api import run
from trtflow.selftest.checks import CHECKS


def run_check(name: str, folder: Path, overrides: Sequence[str]) -> str:
    """What came of it, in a few words. Raises if it fails."""
    check = CHECKS[name]
    words = ["model=model.onnx", f"precision={check.precision}", *check.overrides, *overrides]
    words += ["hydra.run.dir=run", "tracking.enabled=false", "cache.enabled=false"]
    words += ["benchmark.seconds=0.1", "benchmark.warmup=0"]
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):  # away from the user's own config files
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {check.graph}')
        for key, array in _random(check.weights).items():
            weight = array / np.float32(math.sqrt(array.size / len(array)))
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, key))
        onnx.save(model, "model.onnx")
        if check.data:
            np.savez("samples.npz", allow_pickle=False, **_random(check.data))
            words.append("data=samples.npz")
        result = run(words, quiet=True)
    assert result.engine
    if not (result.validation and result.benchmark):
        return f"built in {result.engine.precision}, but not run"
    figures = [
        f"{result.status} in {result.engine.precision}",
        f"error {result.validation.error:.2g}",
        f"{result.benchmark.main.time.median:.3f} ms",
    ]
    if result.benchmark.main.cuda_graph:
        figures.append("in a CUDA graph")
    return ", ".join(figures)


def _random(shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
