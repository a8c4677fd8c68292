"""The same sweep through Hydra's other launchers."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

import trtflow
from conftest import QUICK

SWEEP = ["seed=0,1,2", "backend=onnxruntime", *QUICK, "+stages.die._target_=mine.die"]
DIE = "import os\nfrom trtflow.artifacts import Settings\ndef die(s: Settings) -> None:\n    s.seed == 1 and os._exit(9)"


@pytest.mark.slow
def test_submitit_local_executor(server):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    Path("mine.py").write_text(DIE)
    results = trtflow.sweep(
        [*SWEEP, "hydra/launcher=submitit_local", f"tracking.uri={server}"], quiet=True
    )
    assert [result.status for result in results] == ["verified", "failed", "verified"]
    client = MlflowClient(server)
    parents = {
        client.get_run(result.mlflow.run_id).data.tags["mlflow.parentRunId"] for result in results
    }
    assert parents == {results.mlflow.run_id}


@pytest.mark.parametrize(("launcher", "plugin"), [("slurm", "submitit"), ("ray_cluster", "ray")])
def test_a_set_up_that_would_scatter_runs_is_refused(launcher, plugin):
    pytest.importorskip(f"hydra_plugins.hydra_{plugin}_launcher")
    words = ["seed=0,1", f"hydra/launcher={launcher}"]
    with pytest.raises(trtflow.TrtflowError, match="SQLite"):
        trtflow.sweep(words)
    with pytest.raises(trtflow.TrtflowError, match="own disk"):
        trtflow.sweep([*words, "tracking.enabled=false"])


@pytest.mark.slow
def test_ray_on_this_machine(made_store):
    """Ray probes outside addresses as it starts, so it and its MLflow server get no network."""
    pytest.importorskip("hydra_plugins.hydra_ray_launcher")
    if (
        not (shutil.which("unshare") and shutil.which("ip"))
        or subprocess.run(["unshare", "-n", "true"]).returncode
    ):
        pytest.skip("needs `unshare -n` and `ip`")
    Path("mine.py").write_text(DIE)
    made_store("server.db")
    ray = [
        "hydra/launcher=ray_cluster",
        "hydra.launcher.ray.init.address=local",
        "hydra.launcher.ray.remote.num_gpus=0",
    ]
    ray += [
        "hydra.launcher.ray.remote.num_cpus=1",
        "+hydra.launcher.ray.init.include_dashboard=false",
    ]
    ray += [
        "+hydra.launcher.ray.init._node_ip_address=127.0.0.1",
        "+hydra.launcher.ray.init.object_store_memory=100000000",
    ]
    Path("inside.py").write_text(f"""
import os, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
import mlflow, trtflow
from conftest import mlflow_server
with mlflow_server(os.getcwd()) as server:
    results = trtflow.sweep({[*SWEEP, *ray]!r} + ["tracking.uri=" + server.uri], quiet=True)
    print("runs:", *[mlflow.MlflowClient(server.uri).get_run(r.mlflow.run_id).info.status for r in results])
""")
    script = f"ip link set lo up && exec {shlex.quote(sys.executable)} inside.py"
    done = subprocess.run(
        ["unshare", "-n", "sh", "-c", script], capture_output=True, text=True, timeout=200
    )
    assert "runs: FINISHED FAILED FINISHED" in done.stdout, done.stderr
