"""Models as other tools keep them: in the hub's cache, and as MLflow 3's logged models."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

import graphs
import trtflow
from conftest import cli, refused, run
from trtflow.tracking import store
from trtflow.tracking.destination import Destination

CPU = ["backend=onnxruntime", "+dims.batch=2"]


def cached_on_the_hub(shared):
    """As huggingface_hub 2 leaves it: large files are links on into one store for all repositories."""
    graphs.dense("made/m.onnx", external=True)
    repo, commit = Path("hub/models--lab--net"), "c" * 40
    snapshot = repo / "snapshots" / commit
    for folder in (snapshot, repo / "blobs", repo / "refs"):
        folder.mkdir(parents=True)
    (repo / "refs" / "main").write_text(commit)
    for number, name in enumerate(("m.onnx", "w.bin")):
        blob = repo / "blobs" / f"etag{number}"
        (snapshot / name).symlink_to(f"../../blobs/{blob.name}")
        if name in shared:
            Path(f"hub/blobs/0{number}").mkdir(parents=True)
            Path("made", name).rename(f"hub/blobs/0{number}/hash")
            blob.symlink_to(f"../../blobs/0{number}/hash")
        else:
            Path("made", name).rename(blob)
    return snapshot


@pytest.mark.parametrize("shared", [["w.bin"], ["m.onnx"], ["m.onnx", "w.bin"]])
def test_weights_in_the_hubs_shared_store(shared):
    snapshot = cached_on_the_hub(shared)
    assert run(f"model={snapshot}/m.onnx", *CPU).status == "verified"


def test_a_hub_model_by_name_and_a_link_out_of_the_cache():
    snapshot = cached_on_the_hub(["w.bin"])
    offline = os.environ | {"HF_HUB_CACHE": str(Path("hub").absolute()), "HF_HUB_OFFLINE": "1"}
    words = ["model=hf://lab/net/m.onnx", *CPU, "~stages.benchmark", "tracking.enabled=false"]
    assert "verified: fp32" in cli(*words, env=offline).stdout
    Path("hub/blobs/01/hash").rename("private")
    Path("hub/blobs/01/hash").symlink_to(Path("private").absolute())
    assert "outside its folder" in refused(f"model={snapshot}/m.onnx", *CPU)


LOG = """
import mlflow, onnx, sys
mlflow.set_tracking_uri(sys.argv[1])
mlflow.set_experiment("theirs")
with mlflow.start_run() as run:
    info = mlflow.onnx.log_model(
        onnx.load("m.onnx"), name="net", registered_model_name="theirs", pip_requirements=[]
    )
print(run.info.run_id, info.model_id)
"""


@pytest.mark.slow
def test_logged_models_come_from_the_given_store_and_leave_no_other(server):
    graphs.dense()
    logged = subprocess.check_output([sys.executable, "-c", LOG, server], text=True)
    run_id, model_id = next(line for line in logged.splitlines() if " m-" in line).split()
    for uri in (
        f"models:/{model_id}",
        f"models:/{model_id}/model.onnx",
        f"runs:/{run_id}/net",
        f"runs:/{run_id}/net/model.onnx",
        "models:/theirs/1",
    ):
        assert run(f"model={uri}", f"tracking.uri={server}", *CPU).status == "verified"
    assert not list(Path().rglob("mlflow.db"))
    as_engine = ["pipeline=verify", "engine=models:/theirs/1", f"tracking.uri={server}"]
    assert "with model=" in refused(*as_engine)


@pytest.mark.slow
def test_the_registry_can_be_apart_from_the_store(server, work, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry := f"sqlite:///{work}/registry.db")
    there = [f"tracking.uri={server}", "register=apart@live"]
    result = run("tracking.enabled=true", graphs.dense(), *CPU, *there)
    run("pipeline=register", f"engine=runs:/{result.mlflow.run_id}", *there)
    assert MlflowClient(server, registry).get_model_version_by_alias("apart", "live").version == 1
    assert not MlflowClient(server, server).search_registered_models("name = 'apart'")
    with trtflow.load("models:/apart@live", tracking_uri=server) as engine:
        assert engine.manifest.sha256 == result.engine.sha256


@pytest.mark.parametrize(
    ("uri", "is_local"),
    [
        ("postgresql+psycopg2://host/mlflow", True),
        ("https://host", False),
        ("databricks://profile", False),
        ("azureml://region/mlflow/v1.0/workspace", False),
        ("arn:aws:sagemaker:region:1:mlflow-tracking-server/name", False),
    ],
)
def test_only_a_bare_database_gets_a_local_folder_for_artifacts(uri, is_local):
    location = store.artifact_location(Destination(uri, None, Path("outputs").absolute()))
    assert bool(location) == is_local
