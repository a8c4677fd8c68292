import csv
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from mlflow import MlflowClient

import graphs
import trtflow
from conftest import HAS_GPU, QUICK, RIGHT, cli, free_port, refused, run, soon, statuses
from graphs import noise
from trtflow.records.result import Result
from trtflow.report.ranking import rank

CPU = ["backend=onnxruntime", *QUICK]
STAGES = """
import os, pathlib, time
from trtflow.artifacts import Context, Settings

def trouble(settings: Settings) -> None:
    if settings.seed == 1:
        os.abort()
    if settings.seed == 2:
        raise ValueError("=bad seed")

def hold(settings: Settings) -> None:
    while settings.seed > 1 and pathlib.Path("hold").exists():
        pathlib.Path("holding").touch()
        time.sleep(0.05)

def busy(context: Context) -> None:
    context.log_metric("busy_from", time.time())
    time.sleep(0.8)
    context.log_metric("busy_to", time.time())

def timed(context: Context) -> None:
    with context.alone():
        context.log_metric("alone_from", time.time())
        time.sleep(0.2)
        context.log_metric("alone_to", time.time())
"""


@pytest.fixture(autouse=True)
def _stages(work):
    Path("mine.py").write_text(STAGES)


def sweep(*words):
    return trtflow.sweep(["tracking.enabled=false", *words], quiet=True)


def add(name):
    return f"+stages.{name}._target_=mine.{name}"


def children(client, parent):
    experiment = client.get_run(parent).info.experiment_id
    return client.search_runs([experiment], f"tags.mlflow.parentRunId = '{parent}'")


def only_sweep():
    (record,) = Path("outputs").glob("2*/*/sweep.json")
    return record.parent


def test_shared_work_is_done_once_and_everything_is_reported():
    results = sweep(
        graphs.dense(), "precision=fp32,fp16", "+dims.batch=1,[1,4,8]", "jobs=3", *QUICK
    )
    assert results.ok and [result.status for result in results] == [RIGHT] * 4
    assert results.names[3] == "precision=fp16 dims.batch=[1,4,8]"
    assert [statuses(result)["convert"] for result in results[2:]].count("done") == 1
    with (results.folder / "results.csv").open() as file:
        rows = {row["name"]: row for row in csv.DictReader(file)}
    again = run(*shlex.split(rows[results.names[3]]["command"])[3:])
    assert again.engine.sha256 == results[3].engine.sha256
    assert results.names[3] in (results.folder / "report.html").read_text()
    assert (results.best is not None) == HAS_GPU


@pytest.mark.slow
def test_bracketed_shapes_sweep_and_commas_within_them_do_not():
    results = sweep("pipeline=build", graphs.pair(), "shapes.opt=[p:1x6,q:1x6],[p:2x6,q:2x6]")
    assert [result.profiles[0]["q"].opt for result in results] == [(1, 6), (2, 6)]
    assert len(sweep("pipeline=build", graphs.pair(), "shapes.opt=p:1x6,q:1x6")) == 1


def test_absurd_sweeps_are_refused_at_once():
    for words, message in [
        (["seed=range(1000000000)"], "5000"),
        (["seed=range(100)", "+dims.batch=range(1,100)"], "5000"),
        (["precison=fp32,fp16"], "precision"),
        (["output_dir=a,b"], "whole sweep"),
        (["resume=outputs", "seed=1"], "no other setting"),
    ]:
        with pytest.raises(trtflow.TrtflowError, match=message):
            sweep(*words)


@pytest.mark.slow
def test_one_failure_costs_one_variant(server):
    there = [f"tracking.uri={server}", "tracking.log_engines=best", "register=swept@best"]
    there += [graphs.dense(), "+dims.batch=2"]
    done = cli("seed=0,1,2,3,x", add("trouble"), *CPU, *there, "-m")
    assert done.returncode == 1 and "Traceback" not in done.stdout + done.stderr
    assert all(
        cause in done.stdout
        for cause in ("Aborted", "=bad seed", "valid integer", "models:/swept/1")
    )
    results = [Result.read(only_sweep() / str(number)) for number in range(5)]
    assert [result.status for result in results] == [
        "verified",
        "failed",
        "failed",
        "verified",
        "failed",
    ]
    assert not list(only_sweep().glob("[12]/model.onnx"))
    table = (only_sweep() / "results.csv").read_text()
    assert all(result.mlflow.run_id in table for result in results)
    assert sum(bool(result.mlflow.model_uri) for result in results) == 1
    client, parent = MlflowClient(server), (only_sweep() / ".mlflow-run").read_text()
    found = {child.info.run_name: child.info.status for child in children(client, parent)}
    assert found == {f"seed={s}": "FINISHED" if s in "03" else "FAILED" for s in "0123x"}
    tags = client.get_run(parent).data.tags
    assert "3 of 5 variants failed" in tags["mlflow.note.content"]
    assert "    seed=2: trouble: " in tags["mlflow.note.content"]
    best = next(result for result in results if result.mlflow.model_uri)
    assert tags["trtflow.best.model"] == best.mlflow.model_uri
    assert f"({best.mlflow.page})" in tags["mlflow.note.content"]
    info = client.get_run(best.mlflow.run_id).info
    assert info.start_time == pytest.approx(best.started * 1e3, abs=2)
    assert info.end_time - info.start_time == pytest.approx(best.seconds * 1e3, abs=2)
    assert f"{server}/#/experiments/{info.experiment_id}/runs/{parent}" in done.stdout
    whole = client.get_run(parent).info
    assert whole.start_time <= info.start_time and info.end_time <= whole.end_time
    assert tags["trtflow.failed"] == "3 of 5 variants"
    assert {"report.html", "results.csv"} <= {file.path for file in client.list_artifacts(parent)}
    report = run("pipeline=report", there[0], f"run={parent},{results[0].folder}")
    assert report.description.facts["runs"] == "6"


@pytest.mark.slow
def test_runs_and_report_agree_on_the_experiment(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", MlflowClient(server).create_experiment("by its id"))
    run(*CPU, "tracking.enabled=true", f"tracking.uri={server}")
    assert run("pipeline=report", f"tracking.uri={server}").description.facts["runs"] == "1"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_stop_and_resume(server, stop, work):
    Path("hold").touch()
    words = ["-m", "seed=range(4)", "jobs=1", add("hold"), *CPU, f"tracking.uri={server}"]
    with subprocess.Popen(
        [sys.executable, "-m", "trtflow", *words], stdout=subprocess.PIPE, text=True
    ) as process:
        while not (Path("holding").exists() and (only_sweep() / ".mlflow-run").exists()):
            assert process.poll() is None
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        assert "another process" in cli(f"resume={only_sweep()}").stderr
        process.send_signal(stop)
        printed = process.communicate()[0]
    psutil.wait_procs(family, timeout=5)
    assert process.returncode and all(not p.is_running() or p.status() == "zombie" for p in family)
    assert ("resume=" in printed) == (stop == signal.SIGINT)
    folder = only_sweep().absolute()
    client, parent = MlflowClient(server), (folder / ".mlflow-run").read_text()
    assert client.get_run(parent).info.status == "KILLED"
    assert "RUNNING" not in [child.info.status for child in children(client, parent)]
    before = [Result.read(folder / number).started for number in "01"]
    Path("hold").unlink()
    assert cli(f"resume={folder}", cwd=work.parent).returncode == 0
    assert before == [Result.read(folder / number).started for number in "01"]
    assert [child.info.status for child in children(client, parent)] == ["FINISHED"] * 4
    assert client.get_run(parent).info.status == "FINISHED"


@pytest.mark.slow
def test_nothing_else_runs_while_one_is_timed():
    results = sweep("pipeline=inspect", "seed=range(6)", "jobs=3", add("busy"), add("timed"))
    spans = [
        (r.metrics[f"{k}_from"], r.metrics[f"{k}_to"], k)
        for r in results
        for k in ("busy", "alone")
    ]
    overlaps = [
        (a[2], b[2]) for a in spans for b in spans if a is not b and a[0] < b[1] and b[0] < a[1]
    ]
    assert set(overlaps) == {("busy", "busy")}


@pytest.mark.slow
def test_two_sweeps_start_together_on_a_new_store():
    command = [sys.executable, "-m", "trtflow", "-m", "seed=range(3)", "pipeline=build"]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    client = MlflowClient(f"sqlite:///{Path('outputs/mlflow.db').absolute()}")
    runs = client.search_runs([client.get_experiment_by_name("trtflow").experiment_id])
    assert [each.info.status for each in runs] == ["FINISHED"] * 8


ON_MANY_CORES = """
from trtflow import cli
from trtflow.sources import mlflow_worker
mlflow_worker.cores = lambda: 8
cli.main()
"""


def recorders_of(pid):
    """Of the command's workers, only MLflow's has workers of its own here."""
    return [each for child in psutil.Process(pid).children() for each in child.children()]


def has_open(process, name):
    return any(file.path.endswith(name) for file in process.open_files())


@pytest.mark.slow
@pytest.mark.parametrize("killed", ["nothing", "a recorder", "the command"])
def test_several_processes_record_a_sweep(killed):
    Path("hold").touch()
    words = ["-m", "seed=range(2,6)", "jobs=1", add("hold"), *CPU]
    with subprocess.Popen([sys.executable, "-c", ON_MANY_CORES, *words]) as process:
        try:
            assert soon(Path("holding").exists)
            first, second = recorders_of(process.pid)
            assert soon(lambda: has_open(first, "mlflow.db") and has_open(second, "mlflow.db"))
            assert soon((only_sweep() / ".mlflow-run").exists)
            if killed != "nothing":
                (first if killed == "a recorder" else process).kill()
        finally:
            Path("hold").unlink()
    assert soon(lambda: all(not p.is_running() or p.status() == "zombie" for p in (first, second)))
    if killed == "the command":
        assert cli(f"resume={only_sweep()}").returncode == 0
    client = MlflowClient(f"sqlite:///{Path('outputs/mlflow.db').absolute()}")
    runs = children(client, (only_sweep() / ".mlflow-run").read_text())
    assert [each.info.status for each in runs] == ["FINISHED"] * 4
    on_disk = {Result.read(only_sweep() / str(number)).mlflow.run_id for number in range(4)}
    assert on_disk == {each.info.run_id for each in runs}
    with (only_sweep() / "results.csv").open() as file:
        assert {row["run_id"] for row in csv.DictReader(file)} == on_disk


@pytest.mark.slow
def test_a_sweep_has_recorders_after_a_run_and_after_its_store_is_deleted():
    code = """
import shutil, psutil, trtflow
from trtflow.sources import mlflow_worker
mlflow_worker.cores = lambda: 8
words = ["pipeline=build", "backend=onnxruntime"]
trtflow.run(words, quiet=True)
for _ in range(2):
    assert trtflow.sweep(words, quiet=True)[0].mlflow
    print(sum(len(child.children()) for child in psutil.Process().children()))
    shutil.rmtree("outputs")
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["2", "2"]


def test_several_models_without_the_flag():
    assert "add -m" in refused("model=a.onnx,b.onnx")


@pytest.mark.slow
def test_recorders_take_their_share_of_the_records(made_store):
    folder = sweep("seed=range(6)", "pipeline=build", "backend=onnxruntime").folder
    store = f"sqlite:///{made_store(Path('mlflow.db').absolute())}"
    code = f"""
import time
from pathlib import Path
from trtflow.tracking import recorders, runs
from trtflow.tracking.destination import Destination
runs.record = lambda *_: time.sleep(0.01)
recorders.start()
recorders.open_store({store!r})
while recorders._idle.qsize() < 3:
    time.sleep(0.05)
for each in Path({str(folder)!r}).glob("[0-9]"):
    recorders.record(Destination({store!r}, None, Path.cwd()), each, None, None)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    assert sum(bool(Result.read(each).mlflow) for each in folder.glob("[0-9]")) == 4


@pytest.mark.slow
def test_server_down_then_one_command(server):
    down = f"http://127.0.0.1:{free_port()}"
    done = cli(
        "-m",
        "seed=0,1",
        *CPU,
        f"tracking.uri={down}",
        env=os.environ | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"},
    )
    assert done.returncode == 0 and "whole on disk" in done.stdout
    upload = done.stdout.rpartition("python -m trtflow")[2].replace(down, server)
    parent = run(*shlex.split(upload)).description.facts["MLflow run"]
    assert len(children(MlflowClient(server), parent)) == 2


@pytest.mark.slow
def test_reproduce_from_the_record_alone(server, monkeypatch):
    np.savez("d.npz", x=noise(4, 32))
    there = ["tracking.enabled=true", f"tracking.uri={server}"]
    first = run(*there, graphs.dense(seed=3), "+dims.batch=2", "precision=fp16", "data=d.npz")
    Path("m.onnx").unlink()
    Path("other").mkdir()
    monkeypatch.chdir("other")
    again = run("pipeline=reproduce", there[1], f"run={first.mlflow.run_id}")
    assert again.status == RIGHT and again.description.facts["environment"] == "the same"
    assert again.metrics["identical"] or again.description.facts["outputs"].startswith("agree")
    np.savez("../d.npz", x=noise(5, 32))
    assert "data=PATH" in refused("pipeline=reproduce", there[1], f"run={first.mlflow.run_id}")


@pytest.mark.slow
def test_reproduce_lists_differences_compares_outputs_and_runs_no_stored_code():
    first = run(*CPU, add("busy"))
    record = json.loads((first.folder / "result.json").read_text())
    record["environment"]["onnx"] = "0.1"
    record["config"]["precision"] = "fp16"
    (first.folder / "result.json").write_text(json.dumps(record))
    words = ["pipeline=reproduce", f"run={first.folder}"]
    assert "mine.busy" in refused(*words)
    facts = run(*words, "reproduce.allow_code=true").description.facts
    assert facts["environment: onnx"].startswith("0.1, now") and facts["outputs"].startswith(
        "agree"
    )


@pytest.mark.slow
def test_resuming_registers_nothing_twice_and_leaves_the_alias(server):
    words = [graphs.dense(), "backend=onnxruntime", f"tracking.uri={server}", "register=kept@live"]
    swept = trtflow.sweep([*words, "+dims.batch=1,2", *QUICK], quiet=True)
    assert (
        run(*words, "+dims.batch=4", "tracking.enabled=true").mlflow.registered == "models:/kept/2"
    )
    resumed = trtflow.sweep([f"resume={swept.folder}"], quiet=True)
    client = MlflowClient(server)
    assert resumed.ok and resumed.best.mlflow.registered == "models:/kept/1"
    assert client.get_model_version_by_alias("kept", "live").version == "2"
    run("pipeline=register", f"engine={swept.best.mlflow.run_id}", *words[2:])
    assert client.get_model_version_by_alias("kept", "live").version == "1"


def test_a_registry_that_is_down_is_no_variants_failure(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    words = [graphs.dense(), "backend=onnxruntime", f"tracking.uri=http://127.0.0.1:{free_port()}"]
    swept = trtflow.sweep([*words, "+dims.batch=1,2", "register=down", *QUICK], quiet=True)
    assert not swept.ok and swept.best and not any(result.error for result in swept)


def test_models_with_other_inputs_are_ranked_apart():
    quick = ["backend=onnxruntime", "+dims.batch=2", *QUICK]
    rows = rank({"dense": run(graphs.dense(), *quick), "pair": run(graphs.pair(), *quick)})
    assert [(row.rank, row.best) for row in rows] == [(1, False)] * 2
