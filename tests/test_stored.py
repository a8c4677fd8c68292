"""What release 0.1.0 stored still loads, verifies, reproduces, resumes and serves."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import graphs
import trtflow
from conftest import QUICK, RIGHT, run

X = graphs.noise(2, 32)
KEY = "encryption.key_file=key"
SAME_INPUTS = ["model=m.onnx", "data=d.npz"]


@pytest.fixture(autouse=True)
def stored():
    """Each run's folder, in a project that has been moved here."""
    with tarfile.open(Path(__file__).parent / "stored" / "0.1.0.tar.xz") as archive:
        archive.extractall(filter="data")
    return {name: Path(each) for name, each in json.loads(Path("index.json").read_text()).items()}


def is_right(outputs):
    return graphs.error(outputs["y"], graphs.answer({"x": X})["y"]) < 0.01


def test_every_result_opens_whole(stored):
    def kept(old, new):
        if isinstance(old, dict):
            return all(key in new and kept(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(kept, old, new))
        return old == new

    files = list(Path("outputs").glob("2*/**/result.json"))
    assert len(files) == 10
    for file in files:
        trtflow.Result.read(file.parent).write(Path.cwd())
        assert kept(json.loads(file.read_text()), json.loads(Path("result.json").read_text()))


def test_engines_load_by_path_and_from_mlflow(stored):
    run_id = trtflow.Result.read(stored["run"]).mlflow.run_id
    for source in (
        stored["run"],
        stored["tuning"],
        f"runs:/{run_id}",
        "models:/dense@live",
        "models:/dense/1/model.onnx",
    ):
        with trtflow.load(source) as engine:
            assert is_right(engine(X))
    with trtflow.load(stored["encrypted"], key_file="key") as engine:
        assert is_right(engine(X))


@pytest.mark.parametrize("name", ["run", "tuning", "encrypted"])
def test_engines_verify(stored, name):
    key = [KEY] if name == "encrypted" else []
    result = run("pipeline=verify", f"engine={stored[name]}", *SAME_INPUTS, *QUICK, *key)
    assert result.status == "verified"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "inputs"), [("plan", SAME_INPUTS), ("bundle", ["model=det.onnx"])]
)
def test_plans_and_bundles_verify(stored, name, inputs):
    assert run("pipeline=verify", f"engine={stored[name]}", *inputs, *QUICK).status == "verified"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("run", SAME_INPUTS),
        ("tuning", SAME_INPUTS),
        ("encrypted", [*SAME_INPUTS, KEY]),
        ("plan", SAME_INPUTS),
        ("bundle", ["model=det.onnx"]),
    ],
)
def test_runs_reproduce(stored, name, words):
    result = run("pipeline=reproduce", f"run={stored[name]}", *words)
    assert result.status == (RIGHT if name in ("plan", "bundle") else "verified")
    assert result.engine.precision == trtflow.Result.read(stored[name]).engine.precision


@pytest.mark.parametrize(
    ("name", "file"),
    [("run", ".hydra/config.yaml"), ("tuning", "winner.yaml"), ("tuning", "0/.hydra/config.yaml")],
)
def test_saved_configs_run_again(stored, name, file):
    result = run(f"config={stored[name] / file}", "register=null")
    assert (result.status, result.is_trial) == ("verified", file.startswith("0/"))


@pytest.mark.parametrize("name", ["sweep", "tuning"])
def test_sweeps_resume(stored, name):
    untouched = (stored[name] / "0/result.json").read_bytes()
    shutil.rmtree(stored[name] / "1")
    results = trtflow.sweep([f"resume={stored[name]}"], quiet=True)
    assert results.ok and trtflow.Result.read(stored[name] / "1").status == "verified"
    assert json.loads(untouched)["started"] == trtflow.Result.read(stored[name] / "0").started


def test_the_report_the_gate_and_the_export_read_them(stored):
    assert int(run("pipeline=report").description.facts["runs"]) >= 9
    gate = run("pipeline=gate", f"run={stored['run']}", "baseline=models:/dense@live")
    assert gate.description.facts["gate"] == "passed"
    run("pipeline=export", "engine=models:/dense@live", "export.dir=triton")
    assert Path("triton/model/1/model.onnx").exists()


def test_the_registered_model_serves_on_this_release_of_the_runtime():
    run("pipeline=report")  # which tells the store where it is now
    np.save("x.npy", X)
    script = """
import mlflow, numpy as np, trtflow
mlflow.set_tracking_uri("sqlite:///outputs/mlflow.db")
np.savez("y.npz", **mlflow.pyfunc.load_model("models:/dense@live").predict({"x": np.load("x.npy")}))
assert ".zip" not in trtflow.__file__
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert is_right(np.load("y.npz"))
