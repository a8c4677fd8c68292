"""After each fault: nothing half-written is read as whole, and the next run works."""

import random
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

import graphs
import trtflow
from conftest import QUICK, RIGHT, cli, free_port, mlflow_server, run, statuses
from trtflow.records.manifest import open_engine
from trtflow.records.result import Result
from trtflow.runtime import cuda
from trtflow.system.worker import Worker

MOUNTS = (
    shutil.which("unshare")
    and not subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode
)
needs_mounts = pytest.mark.skipif(not MOUNTS, reason="needs `unshare -m`")
TRTFLOW = f"{sys.executable} -m trtflow tracking.enabled=false ~stages.benchmark"


def in_own_mounts(script):
    Path("disk").mkdir()
    return subprocess.run(["unshare", "-m", "sh", "-c", script], capture_output=True, text=True)


@pytest.mark.slow
def test_killed_at_fifty_random_moments():
    words = [
        graphs.dense(),
        "precision=fp16",
        "backend=onnxruntime",
        "tracking.enabled=false",
        "~stages.benchmark",
    ]
    # One process imports and then forks, so that every kill falls inside a run.
    Path("killer.py").write_text(f"""
import os, random, time, trtflow
def once(batch):
    trtflow.run([*{words!r}, f"+dims.batch={{batch}}"], quiet=True)
once(100)
start = time.time()
once(101)
span, random = time.time() - start, random.Random(0)
for turn in range(50):
    if not (child := os.fork()):
        once(turn // 2 + 1)
        os._exit(0)
    time.sleep(random.uniform(0, span * 1.3))
    os.kill(child, 9)
    os.waitpid(child, 0)
""")
    subprocess.run([sys.executable, "killer.py"], check=True, timeout=200)
    folders = list(Path("outputs").glob("2*/*"))
    finished = [folder for folder in folders if (folder / "result.json").exists()]
    assert 2 <= len(finished) < len(folders)
    assert all(Result.read(folder).status == "verified" for folder in finished)
    assert all(
        open_engine(engine).manifest.status != "failed"
        for engine in Path("outputs").glob("2*/*/model.onnx")
    )
    for batch in random.Random(0).sample(range(1, 26), 8):
        assert run(*words[:3], f"+dims.batch={batch}").status == "verified"
    assert not list(Path("outputs/cache/scratch").glob("*/"))


@needs_mounts
@pytest.mark.parametrize("kilobytes", [40, 300, 600])
@pytest.mark.slow
def test_a_full_disk(kilobytes):
    done = in_own_mounts(
        f"mount -t tmpfs -o size={kilobytes}k none disk; {TRTFLOW} output_dir=disk; echo first $?;"
        f"ls disk/2*/*/model.engine; mount -o remount,size=50m disk; {TRTFLOW} output_dir=disk; echo second $?"
    )
    assert (
        "first 1" in done.stdout
        and "Free some space" in done.stderr
        and "Traceback" not in done.stderr
    )
    assert (
        "No such file" in done.stderr
        and "second 0" in done.stdout
        and f"{RIGHT}: fp32" in done.stdout
    )


@needs_mounts
@pytest.mark.parametrize("key", ["output_dir", "cache.dir"])
def test_a_read_only_folder(key):
    done = in_own_mounts(f"mount -t tmpfs -o ro none disk; {TRTFLOW} {key}=disk")
    assert (
        done.returncode == 1 and "can be written" in done.stderr and "Traceback" not in done.stderr
    )


@pytest.mark.slow
def test_the_server_dies_in_the_middle_of_a_run(work, monkeypatch, made_store):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    made_store("server.db")
    model, port = (
        graphs.write(
            "(float[1,3000] x) => (float[1,3000] y) { y = MatMul(x, w) }",
            w=graphs.noise(3000, 3000),
        ),
        free_port(),
    )
    with mlflow_server(work, port) as server:
        command = [
            sys.executable,
            "-m",
            "trtflow",
            model,
            "pipeline=build",
            f"tracking.uri={server.uri}",
        ]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        while not list(Path("files").rglob("*model.engine*")):
            assert process.poll() is None
            time.sleep(0.002)
    assert "pipeline=upload" in process.communicate()[0] and process.returncode == 0
    (folder,) = Path("outputs").glob("2*/*")
    with mlflow_server(work, port) as server:
        assert cli("pipeline=upload", f"run={folder}", f"tracking.uri={server.uri}").returncode == 0
        result, client = Result.read(folder), MlflowClient(server.uri)
        runs = client.search_runs([client.get_experiment_by_name("trtflow").experiment_id])
        assert [(each.info.run_id, each.info.status) for each in runs] == [
            (result.mlflow.run_id, "FINISHED")
        ]
        facts = run(
            "pipeline=inspect", f"engine={result.mlflow.model_uri}", f"tracking.uri={server.uri}"
        ).description.facts
    assert facts["sha256"] == result.engine.sha256


def test_shapes_that_cannot_fit_in_memory_are_refused_before_the_build():
    done = cli(graphs.dense(), f"+dims.batch=[1,8,{2**40}]", "tracking.enabled=false")
    assert done.stderr.startswith("profile:") and "memory" in done.stderr


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("megabytes_left", [16, 100])  # for the weights; for the buffers
def test_the_gpu_is_out_of_memory(megabytes_left):
    model = graphs.write(
        "(float[8192,3000] x) => (float[8192,3000] y) { y = MatMul(x, w) }",
        w=graphs.noise(3000, 3000),
    )
    with cuda.device(0), closing(cuda.Memory()) as taken:
        taken.reserve(cuda.cu.cuMemGetInfo()[1] - megabytes_left * 2**20)
        with pytest.raises(trtflow.RunFailed, match=r"out of memory\. Free") as caught:
            run(model)
        if megabytes_left < 100:  # too little even for a new process to open the GPU
            done = cli(model, "tracking.enabled=false")
            assert "out of memory. Free" in done.stderr and "Traceback" not in done.stderr
    assert caught.value.result.error.transient
    again = run(model)
    assert again.status == "verified" and statuses(again)["build"] == "cached"


@pytest.mark.gpu
@pytest.mark.parametrize("operator", ["GRU", "RNN"])
def test_kernels_that_never_compile_are_a_failed_stage(operator):
    gates = 3 if operator == "GRU" else 1
    model = graphs.write(
        f"""(float[3,1,2] x, float[2,{5 * gates},2] w, float[2,{5 * gates},5] r)
            => (float[3,2,1,5] y, float[2,1,5] h) {{
            y, h = {operator}<direction="bidirectional", hidden_size=5>(x, w, r) }}"""
    )
    done = cli(model, "tensorrt.compile_timeout=20", "tracking.enabled=false", *QUICK)
    if operator == "GRU" and "RTX 1.6" in done.stderr:
        assert "did not finish in 20 s" in done.stderr and "has GRU" in done.stderr
    else:
        assert "verified: fp32" in done.stdout and done.returncode == 0


def test_a_worker_follows_its_caller_out_of_a_deleted_folder(work, monkeypatch):
    (work / "gone").mkdir()
    monkeypatch.chdir(work / "gone")
    with Worker() as worker:
        worker.call("os.getcwd")
        monkeypatch.chdir(work)
        (work / "gone").rmdir()
        assert worker.call("os.getcwd") == str(work)
