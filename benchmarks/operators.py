"""The `onnx` package's operator cases through the default pipeline.

    python benchmarks/operators.py FOLDER [--every N] [OVERRIDE ...]

Each must end right, or refused with its cause. On a GPU, every verified engine is also called and
compared with the case's expected output here, by a check that shares no code with trtflow's.
FOLDER keeps the cases, and outcomes.jsonl gets a line for each.
"""

import json
import os
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import local

import numpy as np
import onnx

import trtflow
from trtflow.system.worker import Crashed, Worker

SECONDS = 60


def write_cases(folder):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        data = folder / case.name / "test_data_set_0"
        data.mkdir(parents=True, exist_ok=True)
        onnx.save(case.model, data.parent / "model.onnx")
        graph = case.model.graph
        for kind, infos, arrays in zip(
            ("input", "output"), (graph.input, graph.output), case.data_sets[0], strict=True
        ):
            for index, (info, array) in enumerate(zip(infos, arrays, strict=True)):
                if info.type.HasField("tensor_type"):
                    is_proto = isinstance(array, onnx.TensorProto)
                    tensor = array if is_proto else onnx.numpy_helper.from_array(np.asarray(array))
                    tensor.name = info.name
                    onnx.save_tensor(tensor, data / f"{kind}_{index}.pb")


def arrays(case, kind):
    tensors = map(onnx.load_tensor, sorted(case.glob(f"test_data_set_0/{kind}_*.pb")))
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}


def agrees(case, result):
    with trtflow.load(result.engine.path, kernel_cache=False, prepare=False) as engine:
        given = arrays(case, "input")
        got = engine(
            {tensor.name: given[tensor.name].astype(tensor.dtype) for tensor in engine.inputs}
        )
    for name, expected in arrays(case, "output").items():
        right, mine = expected.astype(np.float64), got[name].astype(np.float64)
        scale = np.abs(right[np.isfinite(right)]).max(initial=0)
        slack = (
            (expected.dtype.itemsize == 1 and expected.dtype != bool)
            if expected.dtype.kind in "iub"
            else 0.03 * scale + 1e-5
        )
        if mine.shape != right.shape or not np.allclose(
            mine, right, 0, float(slack), equal_nan=True
        ):
            return False
    return True


def outcome(case, overrides):
    with tempfile.TemporaryDirectory() as output:
        words = [
            f"model={case}/model.onnx",
            f"output_dir={output}",
            "tracking.enabled=false",
            *overrides,
        ]
        try:
            inputs, given = (
                trtflow.run([*words, "pipeline=inspect"], quiet=True).description.inputs,
                arrays(case, "input"),
            )
            sizes = {
                t.name: given[t.name].ravel() if t.is_shape_tensor else given[t.name].shape
                for t in inputs
            }
            shapes = ",".join(
                f"{name}:{'x'.join(map(str, size)) or 'scalar'}" for name, size in sizes.items()
            )
            words += [
                "~stages.benchmark",
                *([f"data={case}", f"shapes.opt={shapes}"] if inputs else []),
            ]
            result = trtflow.run(words, quiet=True)
        except trtflow.RunFailed as failed:
            is_bug = (failed.result.folder / "traceback.log").exists()
            detail = (
                (failed.result.folder / "traceback.log").read_text()[-700:]
                if is_bug
                else str(failed)[:400]
            )
            return "TRACEBACK" if is_bug else f"refused in {failed.result.error.stage}", detail
        if result.status == "verified" and not agrees(case, result):
            return "WRONGLY VERIFIED", ""
        return result.status, " ".join(result.warnings)


def main(folder, overrides, every):
    if not any(folder.glob("test_*")):
        write_cases(folder)
    own = local()

    def run(case):
        own.worker = getattr(own, "worker", None) or Worker()
        try:
            kind, detail = own.worker.call("operators.outcome", case, overrides, timeout=SECONDS)
        except trtflow.TrtflowError as error:
            kind, detail = (
                "HANG OR CRASH" if isinstance(error, Crashed) else "SCRIPT ERROR",
                str(error),
            )
        if kind.isupper() or "CUDA" in detail or "Cuda" in detail:
            own.worker = own.worker.stop()
        return {"case": case.name, "outcome": kind, "detail": detail}

    counts = Counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool, (folder / "outcomes.jsonl").open("w") as log:
        for line in pool.map(run, sorted(folder.glob("test_*"))[::every]):
            print(json.dumps(line), file=log, flush=True)
            counts[line["outcome"]] += 1
    print(dict(counts.most_common()))


if __name__ == "__main__":
    words = sys.argv[2:]
    every = int(words.pop(words.index("--every") + 1)) if "--every" in words else 1
    main(Path(sys.argv[1]).absolute(), [word for word in words if word != "--every"], every)
