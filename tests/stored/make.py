"""Have a release write one of everything that users store.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/stored/make.py EMPTY_FOLDER ARCHIVE.tar.xz

The archive has the project's folder, with index.json naming each run's folder in it.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np

import trtflow

sys.path.insert(0, str(Path(__file__).parents[1]))
import graphs

CPU = ["model=m.onnx", "+dims.batch=[1,2,4]", "data=d.npz", "backend=onnxruntime"]
QUICK = ["benchmark.seconds=0.02", "benchmark.warmup=0"]


def write_runs():
    graphs.dense()
    graphs.write(
        """(float[2,3,3] x) => (float[2] y) {
            a = MatMul(x, w)\n d = Det(a)\n y = Tanh(d) }""",
        "det.onnx",
        w=graphs.noise(3, 3, scale=0.5),
    )
    np.savez("d.npz", x=graphs.noise(16, 32))
    Path("key").write_text("a key that guards nothing")
    return {
        "run": trtflow.run([*CPU, *QUICK, "register=dense@live"]),
        "sweep": trtflow.sweep([*CPU, *QUICK, "precision=fp32,fp16", "tracking.log_engines=none"]),
        "tuning": trtflow.run([*CPU, *QUICK, "pipeline=tune", "tune.precisions=[fp32,fp16]"]),
        "encrypted": trtflow.run([*CPU, *QUICK, "encryption.key_file=key"]),
        "plan": trtflow.run([*CPU[:3], "precision=fp16"]),
        "bundle": trtflow.run(["model=det.onnx", "partition.enabled=true"]),
    }


if __name__ == "__main__":
    archive = Path(sys.argv[2]).absolute()
    os.chdir(sys.argv[1])
    index = {name: str(run.folder.relative_to(Path.cwd())) for name, run in write_runs().items()}
    Path("index.json").write_text(json.dumps(index))
    shutil.rmtree("outputs/cache")
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".")
