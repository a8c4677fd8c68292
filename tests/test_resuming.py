"""A sweep's variants are all made from the same things, also when it goes on later."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from test_sweeps import CPU, sweep

import graphs
import trtflow
from conftest import run
from graphs import noise
from trtflow.report.ranking import first_mixed, rank
from trtflow.sources import lookup
from trtflow.sweeps.task import Task
from trtflow.sweeps.variants import SweepRecord

KEY = "TRTFLOW_ENCRYPTION_KEY"
RETRAIN = """
import shutil
from trtflow.artifacts import Validation
def retrain(validation: Validation) -> None:
    shutil.copy("retrained.onnx", "m.onnx")
"""


def stopped(*words):
    """The folder of a sweep that lacks its second variant."""
    folder = sweep("backend=onnxruntime", "~stages.benchmark", "seed=0,1", "jobs=1", *words).folder
    shutil.rmtree(folder / "1")
    return folder


def resume(folder):
    return trtflow.sweep([f"resume={folder}"], quiet=True)


def test_resume_refuses_a_model_that_has_changed():
    results = sweep("pipeline=build", graphs.dense(), "+dims.batch=1,2")
    graphs.dense(seed=1)
    with pytest.raises(trtflow.TrtflowError, match="has changed"):
        trtflow.sweep([f"resume={results.folder}"])


@pytest.mark.slow
def test_resume_refuses_a_changed_calibration_table():
    np.savez("d.npz", x=noise(16, 32))
    words = [*CPU, graphs.dense(), "data=d.npz", "precision=int8", "validate.tolerance=0.2"]
    shutil.copy(run(*words, "+dims.batch=1").folder / "calibration.cache", "table")
    words += ["convert.table=table", "+dims.batch=1,2", "tracking.enabled=false"]
    folder = trtflow.sweep(words, quiet=True).folder
    shutil.rmtree(folder / "1")
    assert resume(folder).ok
    Path("table").write_text(Path("table").read_text().replace("x: 3c", "x: 3d"))
    with pytest.raises(trtflow.TrtflowError, match="table has changed"):
        resume(folder)


def test_a_model_that_changes_during_a_sweep_leaves_no_best():
    graphs.dense(seed=1)
    shutil.move("m.onnx", "retrained.onnx")
    Path("training.py").write_text(RETRAIN)
    stage = ["+stages.retrain._target_=training.retrain", "retrain.after=benchmark"]
    results = sweep(*CPU, graphs.dense(), "+dims.batch=1,2", "jobs=1", *stage)
    assert len({result.model.sha256 for result in results}) == 2
    assert not results.ok and results.best is None
    assert not any(row.best for row in rank(lookup.results_in(results.folder)))


def test_a_file_that_a_variant_writes_to_does_not_mix_a_sweep():
    result = run("pipeline=build", "backend=onnxruntime")
    Path("timings").touch()
    results = [replace(result, files={"timings": sha256}) for sha256 in ("a", "b", None)]
    assert (first_mixed(results[:2]), first_mixed(results)) == ("timings", None)


def test_resume_refuses_a_changed_metric():
    code = "import functools, trtflow.measure.metrics as own\nm = functools.partial(own.cosine)"
    Path("judge.py").write_text(code)
    folder = stopped("validate.metric=judge.m", "validate.metric_min=0.9")
    Path("judge.py").write_text("m = lambda *a: 0")
    with pytest.raises(trtflow.TrtflowError, match=r"judge\.py has changed"):
        resume(folder)


def test_resume_needs_the_key_and_the_store_that_the_environment_gave(monkeypatch):
    monkeypatch.setenv(KEY, "k" * 32)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "team.db")
    assert SweepRecord.begun((), (), tracks=True).variables == (KEY, "MLFLOW_TRACKING_URI")
    folder = stopped()
    task = Task(folder, Path.cwd(), dict(enumerate(SweepRecord.read(folder).variants)))
    monkeypatch.setenv(KEY, "j" * 32)
    with pytest.raises(trtflow.TrtflowError, match="not the key"):
        resume(folder)
    monkeypatch.delenv(KEY)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(trtflow.TrtflowError, match=f"with {KEY} set"):
        resume(folder)
    with pytest.raises(trtflow.TrtflowError, match=f"this node lacks {KEY}"):
        task(SimpleNamespace(variant=1))
    assert not (folder / "1").exists()


def test_resume_sets_the_variables_of_the_config_again():
    Path("site_.py").write_text("import os\ndef see() -> None:\n    assert os.environ['SITE']")
    assert resume(stopped("+stages.see._target_=site_.see", "+hydra.job.env_set.SITE=1")).ok


def test_a_copy_of_a_project_goes_on_with_its_own_files(work, monkeypatch):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    stopped(graphs.dense(), "+dims.batch=1", "hydra.sweep.dir=outputs/ci")
    shutil.copytree(work / "old", work / "new")
    monkeypatch.chdir(work / "new")
    graphs.dense(seed=1)
    with pytest.raises(trtflow.TrtflowError, match="has changed"):
        resume("outputs/ci")


@pytest.mark.slow
def test_a_search_that_finds_another_winner_leaves_the_registered_engine(made_store):
    made_store("outputs/mlflow.db")
    words = ["pipeline=tune", "tracking.enabled=true", "tune.precisions=[fp32]", "register=net"]
    Path("key").write_text("k" * 32)  # so that each build has another hash
    first = run(*words, *CPU, graphs.dense(), "+dims.batch=2", "encryption.key_file=key")
    (again,) = resume(first.folder)
    assert first.engine.sha256 != again.engine.sha256
    for version, result in enumerate((first, again), 1):
        found = run("pipeline=inspect", f"engine=models:/net/{version}").description
        assert found.facts["sha256"] == result.engine.sha256
