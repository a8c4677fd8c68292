"""What trtflow itself costs, on a machine without a GPU: `python benchmarks/overhead.py FOLDER`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil

BARE = """
import mlflow
mlflow.set_tracking_uri("sqlite:///bare.db")
with mlflow.start_run():
    pass
"""


def measure(*words, memory=False):
    """Seconds, and the peak resident memory of the process with all its children, in GB."""
    start, peak = time.perf_counter(), 0
    variables = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL, env=variables)
    while memory and process.poll() is None:
        with suppress(psutil.Error):
            family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        time.sleep(0.02)
    assert process.wait() == 0, words
    return time.perf_counter() - start, peak / 1e9


def trtflow(*words, **options):
    return measure("-m", "trtflow", *words, **options)


def chain(name, layers, width):
    """Products and Tanh in turn, with external weights."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for i in range(layers):
        weight = random.standard_normal((width, width), np.float32) * width**-0.5
        weights.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
        nodes.append(onnx.helper.make_node("MatMul", [f"v{i}", f"w{i}"], [f"m{i}"]))
        nodes.append(onnx.helper.make_node("Tanh", [f"m{i}"], [f"v{i + 1}"]))
    ends = [[onnx.helper.make_tensor_value_info(f"v{i}", 1, ["batch", width])] for i in (0, layers)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, name, *ends),
        ir_version=9,
        opset_imports=[onnx.helper.make_opsetid("", 18)],
    )
    for weight in weights:
        model.graph.initializer.add().CopyFrom(weight)
    onnx.save(model, f"{name}.onnx", save_as_external_data=True, location=f"{name}.bin")
    return [f"model={name}.onnx", "+dims.batch=[1,8,32]", "precision=fp16", f"output_dir={name}"]


def main():
    print(f"--help: {statistics.median(trtflow('--help')[0] for _ in range(5)):.2f} s")
    for precision in ("fp32", "fp16"):
        words = ["experiment=minilm", f"precision={precision}"]
        seconds, peak = trtflow(*words, "pipeline=build", f"output_dir={precision}", memory=True)
        first, _ = trtflow(*words)[0], measure("-c", BARE)
        turns = [(trtflow(*words)[0], measure("-c", BARE)[0]) for _ in range(5)]
        again, bare = map(statistics.median, zip(*turns, strict=True))
        print(
            f"MiniLM {precision}: built in {seconds:.1f} s and {peak:.2f} GB; first run {first:.1f} s"
        )
        print(
            f"    again {again:.2f} s, {again / bare:.2f} x the {bare:.2f} s of an empty MLflow run"
        )
    for count in (20, 200):
        seconds, peak = trtflow(
            "-m", f"+dims.batch=range(1,{count + 1})", f"output_dir=s{count}", memory=True
        )
        print(f"{count} variants: {seconds / count:.2f} s each, {peak:.2f} GB")
    for name, layers, width in (
        ("small", 14, 2048),
        ("large", 140, 2048),
        ("short", 100, 64),
        ("long", 1000, 64),
    ):
        seconds, peak = trtflow(
            *chain(name, layers, width), "pipeline=build", "tracking.enabled=false", memory=True
        )
        print(
            f"{layers * width * width * 4 / 1e9:.2f} GB, {2 * layers} nodes: {seconds:.1f} s, {peak:.2f} GB"
        )
    for rows in (10_000, 100_000):
        np.savez(f"{rows}.npz", v0=np.random.default_rng(0).standard_normal((rows, 64), np.float32))
        words = [*chain(f"rows{rows}", 4, 64), f"data={rows}.npz", "tracking.enabled=false"]
        print("{} samples: {:.1f} s, {:.2f} GB".format(rows, *trtflow(*words, memory=True)))


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp(dir=Path(sys.argv[1])))
    main()
