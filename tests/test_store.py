"""The SQLite store, after a kill, a move or a copy."""

import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient

import graphs
import trtflow
from conftest import QUICK, refused, run, soon
from graphs import noise
from trtflow.records.result import Result
from trtflow.report.terminal import mlflow_lines

ON = ["tracking.enabled=true", "backend=onnxruntime"]


def register(batch, *words):
    return run(*ON, graphs.dense(), f"+dims.batch={batch}", "register=net@now", *words)


def batch_of(uri, **options):
    with trtflow.load(uri, **options) as engine:
        return engine.profiles[0]["x"].max[0]


def test_a_kill_while_the_store_is_made_leaves_none_of_it():
    script = """
import os, alembic.op
from trtflow.sources import mlflow_store
alembic.op.add_column = lambda *_, **__: os._exit(9)
mlflow_store.client("sqlite:///outputs/mlflow.db")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert not Path("outputs/mlflow.db").exists()


@pytest.mark.slow
def test_a_command_that_is_killed_meanwhile_leaves_no_temporary_store(work):
    (temporary := work / "tmp").mkdir()
    command = [sys.executable, "-m", "trtflow", "pipeline=build"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}) as process:
        assert soon(lambda: any(temporary.glob("*/mlflow.db")))
        process.kill()
    assert soon(lambda: not any(temporary.glob("*/mlflow.db")))


@pytest.mark.parametrize("state", ["some tables", "cut short", "empty"])
def test_a_half_made_store_is_made_again(state):
    folder = run("pipeline=build").folder
    with closing(sqlite3.connect("outputs/mlflow.db")) as database:
        database.executescript(
            "CREATE TABLE experiments (experiment_id); CREATE TABLE runs (run_uuid);"
            "CREATE TABLE alembic_version (version_num); INSERT INTO alembic_version VALUES ('0');"
        )
    if state != "some tables":
        os.truncate("outputs/mlflow.db", 5000 if state == "cut short" else 0)
    run("pipeline=upload", f"run={folder}")
    assert Result.read(folder).mlflow.model_uri


def test_a_damaged_store_with_records_is_never_replaced():
    folder = run("pipeline=build").folder
    Path("outputs/mlartifacts").mkdir()
    Path("outputs/mlflow.db").write_bytes(b"not a database" * 99)
    assert "is damaged" in refused("pipeline=upload", f"run={folder}")
    assert Path("outputs/mlflow.db").read_bytes().startswith(b"not a")


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
@pytest.mark.slow
def test_a_moved_or_copied_store_works_in_its_new_place(move, work, monkeypatch):
    old, new = work / "old é", work / "new%20place #1"
    old.mkdir()
    monkeypatch.chdir(old)
    first = register(1)
    monkeypatch.chdir(work)
    move(old, new)
    before = sorted(old.rglob("*"))
    monkeypatch.chdir(new)
    assert batch_of("models:/net@now") == batch_of(first.mlflow.model_uri) == 1
    second = register(2)
    assert second.mlflow.registered == "models:/net/2" and sorted(old.rglob("*")) == before
    shutil.rmtree(old, ignore_errors=True)
    assert (batch_of("models:/net/1"), batch_of("models:/net@now")) == (1, 2)
    assert [path.name for path in work.iterdir()] == [new.name]
    shown = shlex.split(mlflow_lines(second.mlflow).splitlines()[1])[-1]
    assert MlflowClient(shown).get_run(second.mlflow.run_id)
    for uri in (shown, f"sqlite:///{new}/outputs/mlflow.db"):
        assert batch_of("models:/net/1", tracking_uri=uri) == 1


def test_artifacts_that_are_kept_elsewhere_stay_there(work):
    Path("outputs").mkdir()
    client = MlflowClient(f"sqlite:///{work}/outputs/mlflow.db")
    client.create_experiment("trtflow", (work / "share" / "mlartifacts").as_uri())
    register(1)
    shutil.move("outputs", "moved")
    register(2, "output_dir=moved")
    assert len(list(Path("share/mlartifacts").iterdir())) == 2
    assert batch_of("models:/net/1", tracking_uri="moved/mlflow.db") == 1


def test_a_folder_whose_name_looks_like_a_query():
    assert register(1, "output_dir=what?").mlflow.registered
    assert {path.name for path in Path().iterdir()} == {"what?", "m.onnx"}


@pytest.mark.slow
def test_a_sweep_goes_on_in_a_moved_project(work, monkeypatch):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    np.savez("d.npz", x=noise(8, 32))
    words = [*ON, *QUICK, graphs.dense(), "data=d.npz", "+dims.batch=1,2"]
    first = trtflow.sweep(words, quiet=True)
    shutil.rmtree(first.folder / "1")
    monkeypatch.chdir(work)
    shutil.move("old", "new")
    monkeypatch.chdir("new")
    again = trtflow.sweep([f"resume={first.folder.relative_to(work / 'old')}"], quiet=True)
    assert again.ok and again.mlflow.run_id == first.mlflow.run_id and not (work / "old").exists()
