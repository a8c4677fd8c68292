"""Against real MLflow stores and servers."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from test_files import NORMALIZED, classifier, photo

import graphs
import trtflow
from conftest import HAS_GPU, QUICK, cli, free_port, refused, run, serving, soon
from graphs import answer, error, noise
from trtflow.records.manifest import open_engine
from trtflow.records.result import Result

ON = "tracking.enabled=true"
RUNS_HERE = f"backend={'tensorrt' if HAS_GPU else 'onnxruntime'}"


def only_result():
    (folder,) = Path("outputs").glob("2*/*")
    return Result.read(folder)


def test_default_store_holds_the_whole_run():
    subprocess.run(["git", "init", "-q"], check=True)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, "commit", "-qm", "start", "--allow-empty"], check=True)
    model = graphs.write(
        '(float[2,4] x) => (float[2,4] "/a[0]:b", float[2,4] "/a[0]=b") { "/a[0]:b" = Relu(x)\n "/a[0]=b" = Neg(x) }'
    )
    np.savez("d.npz", x=noise(2, 4))
    done = cli(model, "data=d.npz", RUNS_HERE, *QUICK)
    result, store = only_result(), f"sqlite:///{Path('outputs/mlflow.db').absolute()}"
    assert done.returncode == 0 and f"mlflow ui --backend-store-uri {store}" in done.stdout
    client = MlflowClient(store)
    recorded = client.get_run(result.mlflow.run_id)
    data = recorded.data
    assert recorded.info.status == "FINISHED" and data.params["stages.benchmark.seconds"] == "0.02"
    assert {"seconds.build", "validation.error", "latency_ms.median"} <= data.metrics.keys()
    assert len([key for key in data.metrics if key.startswith("validation._a")]) == 8
    assert len(data.tags["mlflow.source.git.commit"]) == 40 and data.tags["env.onnxruntime"]
    assert data.tags["trtflow.data.sha256"] == result.data.sha256
    stored = [file.name for file in Path("outputs/mlartifacts").rglob("*")]
    assert result.engine.path.name + ".json" in stored and "d.npz" not in stored


@pytest.mark.slow
def test_server_failure_model_storage_and_verify(server):
    there = [ON, f"tracking.uri={server}", RUNS_HERE, "tracking.experiment=one"]
    client, model = MlflowClient(server), graphs.dense(seed=7, external=True)
    with pytest.raises(trtflow.RunFailed) as caught:
        run(*there, model)
    failed = client.get_run(caught.value.result.mlflow.run_id)
    assert failed.info.status == "FAILED" and "no range" in failed.data.tags["trtflow.error"]
    np.savez("d.npz", x=noise(4, 32))
    built = run(
        *there, model, "+dims.batch=2", "pipeline=build", "data=d.npz", "tracking.log_data=true"
    )
    assert built.mlflow.source_uri == caught.value.result.mlflow.source_uri
    for name in ("m.onnx", "w.bin", "d.npz"):
        Path(name).unlink()
    verified = run(*there, "pipeline=verify", f"engine=runs:/{built.mlflow.run_id}", *QUICK)
    assert (verified.status, verified.validation.data) == ("verified", "real")
    assert (
        client.get_run(built.mlflow.run_id).data.tags["trtflow.verified_by"]
        == verified.mlflow.run_id
    )
    assert (
        run(*there, f"model={built.mlflow.source_uri}", "+dims.batch=2").model.sha256
        == built.model.sha256
    )


@pytest.mark.parametrize("reachable", [True, False])
def test_no_secret_is_printed_or_saved(server, reachable):
    host = server.removeprefix("http://") if reachable else f"127.0.0.1:{free_port()}"
    Path("mine.py").write_text("""
from trtflow.artifacts import Engine
def notify(engine: Engine, *, api_key: str, token: str) -> None:
    assert (len(api_key), len(token)) == (10, 10)
    raise ValueError(f"refused {api_key} and {token}")
""")
    Path("c.yaml").write_text(
        "stages: {notify: {_target_: mine.notify, token: '${oc.env:SOURCE}'}}"
    )
    variables = {
        "SOURCE": "fromenv456",
        "HF_TOKEN": "hubtoken789",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    }
    words = [
        f"tracking.uri=http://me:pa%40ss123@{host}",
        "config=c.yaml",
        "notify.api_key=typedkey12",
        "pipeline=build",
    ]
    done, shown = (
        cli(*words, env=os.environ | variables),
        cli(*words, "--cfg", env=os.environ | variables),
    )
    assert "notify: ValueError: refused" in done.stderr
    texts = [done.stdout, done.stderr, shown.stdout]
    texts += [
        file.read_bytes().decode("latin-1") for file in Path("outputs").rglob("*") if file.is_file()
    ]
    if reachable:
        client, run_id = MlflowClient(server), only_result().mlflow.run_id
        texts.append(str(client.get_run(run_id)))
        texts += [
            file.read_text()
            for file in Path(client.download_artifacts(run_id, "", ".")).glob("*.json")
        ]
    for secret in ("pa%40ss123", "pa@ss123", "typedkey12", "fromenv456", "hubtoken789"):
        assert not [text for text in texts if secret in text]


@pytest.mark.slow
def test_server_down_costs_no_engine_and_one_command_uploads(server):
    down = f"http://127.0.0.1:{free_port()}"
    done = cli(
        "pipeline=build",
        f"tracking.uri={down}",
        env=os.environ | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"},
    )
    result = only_result()
    assert done.returncode == 0 and result.engine.path.exists() and result.mlflow is None
    words = shlex.split(result.warnings[-1].partition("python -m trtflow")[2].replace(down, server))
    run_ids = set()
    for _ in range(2):
        run(*words)
        run_ids.add(Result.read(result.folder).mlflow.run_id)
    assert MlflowClient(server).get_run(run_ids.pop()).info.status == "FINISHED" and not run_ids


def test_a_killed_run_is_not_left_running(server):
    Path("mine.py").write_text("import time\ndef wait() -> None:\n    time.sleep(60)")
    command = [
        sys.executable,
        "-m",
        "trtflow",
        f"tracking.uri={server}",
        "+stages.wait._target_=mine.wait",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not (markers := list(Path("outputs").glob("2*/*/.mlflow-run"))):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    client = MlflowClient(server)
    assert soon(lambda: client.get_run(markers[0].read_text()).info.status == "KILLED")


@pytest.mark.slow
def test_registry_takes_only_verified_engines_and_serves_them(server, work):
    there = [ON, f"tracking.uri={server}", RUNS_HERE, graphs.dense(), "+dims.batch=[1,2,4]"]
    assert "real samples" in refused(*there, "precision=fp16", "register=tiny@best")
    for words, message in (
        (["pipeline=build"], "it is unverified"),
        (["precision=fp16"], "random samples"),
    ):
        run_id = run(*there, *words).mlflow.run_id
        assert message in refused(
            "pipeline=register", there[1], f"engine=runs:/{run_id}", "register=tiny"
        )
    assert run(*there, "register=tiny@best").mlflow.registered == "models:/tiny/1"
    x = noise(3, 32)
    with trtflow.load("models:/tiny@best", tracking_uri=server) as engine:
        assert error(engine(x)["y"], answer({"x": x})["y"]) < 0.005

    port = free_port()
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "models",
        "serve",
        "-m",
        "models:/tiny@best",
        "--env-manager=local",
        f"--port={port}",
    ]
    variables = {
        "MLFLOW_TRACKING_URI": server,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with serving(command, port, "/ping", env=os.environ | variables):

        def post(x):
            body = json.dumps({"inputs": {"x": x.tolist()}}).encode()
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
            )
            return json.load(urllib.request.urlopen(request))["predictions"]["y"]

        with pytest.raises(urllib.error.HTTPError) as caught:
            post(noise(5, 32))
        assert caught.value.code == 400
        assert "5x32 is outside the engine's range" in json.load(caught.value)["message"]
        served = post(x)
    assert error(served, answer({"x": x})["y"]) < 0.005


@pytest.mark.slow
def test_logged_model_runs_on_its_own_copy_of_the_runtime(server):
    result = run(ON, f"tracking.uri={server}", RUNS_HERE, graphs.dense(), "+dims.batch=[1,2,4]")
    script = f"""
import mlflow, numpy, os, sys
sys.path[:] = [path for path in sys.path if not os.path.exists(path + "/trtflow/__init__.py")]
model = mlflow.pyfunc.load_model({result.mlflow.model_uri!r}, dst_path=".")
import trtflow
print(model.predict({{"x": numpy.ones((2, 32), "float32")}})["y"].shape, model.metadata.signature.inputs, trtflow.__file__)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script], text=True, env=os.environ | {"MLFLOW_TRACKING_URI": server}
    )
    assert (
        "(2, 24) ['x': Tensor('float32', (-1, 32))]" in printed
        and "code/trtflow.zip/trtflow" in printed
    )
    version = open_engine(result.folder).manifest.library.version
    assert f"=={version}" in next(Path().rglob("requirements.txt")).read_text()


def test_the_default_run_contacts_nothing():
    """In any of its processes, with the variables that would keep MLflow quiet in a test unset."""
    Path("sitecustomize.py").write_text(f"""
import sys
def note(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        open({str(Path("contacts").absolute())!r}, "a").write(repr(arguments))
        raise OSError("offline")
sys.addaudithook(note)
""")
    variables = {
        k: v
        for k, v in os.environ.items()
        if not ("TELEMETRY" in k or k in ("CI", "PYTEST_CURRENT_TEST"))
    }
    variables["PYTHONPATH"] = os.pathsep.join([str(Path.cwd()), *sys.path])
    assert cli(*QUICK, env=variables).returncode == 0 and only_result().mlflow
    assert not Path("contacts").exists()


@pytest.mark.slow
def test_loading_from_a_store_that_was_deleted_and_made_again():
    for batch in (1, 2):
        run(ON, RUNS_HERE, graphs.dense(), f"+dims.batch={batch}", "register=again@now")
        with trtflow.load("models:/again@now") as engine:
            assert engine.profiles[0]["x"].max == (batch, 32)
        with pytest.raises(trtflow.TrtflowError, match="NAME@ALIAS"):
            trtflow.load("models:/again")
        shutil.rmtree("outputs")
    assert not Path("mlflow.db").exists()


@pytest.mark.slow
def test_a_store_that_another_process_made_again_is_recorded_in(made_store):
    for _ in range(2):
        made_store("outputs/mlflow.db")
        assert run(ON, "pipeline=build").mlflow
        shutil.rmtree("outputs")


@pytest.mark.slow
def test_a_run_that_is_recorded_again_has_each_metric_once(made_store):
    made_store("outputs/mlflow.db")
    result = run(ON, "pipeline=build")
    run(ON, "pipeline=upload", f"run={result.folder}")
    client = MlflowClient(result.mlflow.tracking_uri)
    assert len(client.get_metric_history(result.mlflow.run_id, "engine.bytes")) == 1


@pytest.mark.slow
def test_an_error_that_lists_a_file_named_in_latin_1_is_saved_and_recorded(made_store):
    made_store("outputs/mlflow.db")
    Path(os.fsdecode(b"caf\xe9.onnx")).touch()
    with pytest.raises(trtflow.RunFailed, match=r"(?s)no model file.*caf") as caught:
        run(ON, "model=missing.onnx")
    assert caught.value.result.mlflow


def test_a_deleted_experiment_of_models_comes_with_the_command_that_restores_it(made_store):
    made_store("outputs/mlflow.db")
    client = MlflowClient(f"sqlite:///{Path('outputs/mlflow.db').absolute()}")
    client.delete_experiment(number := client.create_experiment("trtflow-models"))
    (warning,) = run(ON, RUNS_HERE, graphs.dense(), "+dims.batch=2", "pipeline=build").warnings
    assert f"mlflow experiments restore -x {number}" in warning and "set tracking" not in warning


def test_only_the_samples_of_a_folder_are_uploaded(made_store):
    made_store("outputs/mlflow.db")
    for folder in ("data", "elsewhere"):
        Path(folder).mkdir()
    np.savez("elsewhere/d.npz", x=noise(4, 32))
    Path("data/linked").symlink_to(Path("elsewhere").absolute())
    for name in (".env", "patients.xlsx"):
        Path("data", name).write_text("private")
    run(ON, RUNS_HERE, graphs.dense(), "+dims.batch=2", "data=data", "tracking.log_data=true")
    (stored,) = Path("outputs/mlartifacts").glob("**/data/data")
    assert [path.name for path in stored.rglob("*")] == ["linked", "d.npz"]


def test_a_table_of_images_is_uploaded_with_them(made_store):
    made_store("outputs/mlflow.db")
    for name in ("a", "b", "private"):
        photo(f"set/images/{name}.png", ord(name[0]))
    Path("set/list.csv").write_text("file\nimages/a.png\nimages/b.png\n")
    words = [ON, RUNS_HERE, classifier(), *NORMALIZED, "+dims.batch=2", "data=set/list.csv"]
    built = run(*words, "tracking.log_data=true")
    shutil.rmtree("set")
    assert sorted(path.name for path in Path("outputs").rglob("*.png")) == ["a.png", "b.png"]
    assert run("pipeline=verify", f"engine={built.folder}", *QUICK).data.sha256 == built.data.sha256


def test_a_table_whose_images_are_elsewhere_is_not_uploaded(made_store):
    made_store("outputs/mlflow.db")
    photo("a.png")
    Path("list.txt").write_text(str(Path("a.png").absolute()))
    words = [ON, RUNS_HERE, classifier(), *NORMALIZED, "+dims.batch=1", "data=list.txt"]
    result = run(*words, "tracking.log_data=true")
    assert not result.mlflow.data_uri and "not uploaded" in result.warnings[-1]


def test_samples_that_changed_since_the_run_are_not_uploaded(made_store):
    made_store("outputs/mlflow.db")
    np.savez("d.npz", x=noise(4, 32))
    built = run(RUNS_HERE, graphs.dense(), "+dims.batch=2", "data=d.npz")
    np.savez("d.npz", x=noise(5, 32))
    upload = run("pipeline=upload", f"run={built.folder}", "tracking.log_data=true")
    assert "d.npz has changed" in upload.warnings[0]
    assert trtflow.Result.read(built.folder).mlflow and not list(Path("outputs").glob("**/d.npz"))


def test_a_model_that_changed_since_the_run_is_said_not_to_be_stored(made_store):
    made_store("outputs/mlflow.db")
    built = run(RUNS_HERE, graphs.dense(), "+dims.batch=2", "pipeline=build")
    graphs.dense(seed=1)
    assert "m.onnx has changed" in run("pipeline=upload", f"run={built.folder}").warnings[0]


def test_storing_a_model_leaves_its_file_untouched_for_other_runs(made_store):
    made_store("outputs/mlflow.db")
    model, before = graphs.dense(), Path("m.onnx").stat()
    assert run(ON, RUNS_HERE, model, "+dims.batch=2", "pipeline=build").mlflow.source_uri
    assert Path("m.onnx").stat().st_ctime_ns == before.st_ctime_ns
    (stored,) = Path("outputs/mlartifacts").rglob("onnx/model.onnx")
    assert not stored.is_symlink() and stored.read_bytes() == Path("m.onnx").read_bytes()
