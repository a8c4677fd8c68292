import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
from hypothesis import settings

import trtflow
from advice import require_progress
from trtflow.entry.choices import Choices
from trtflow.entry.hydra_files import Files
from trtflow.entry.pipelines import shipped
from trtflow.sources import mlflow_store
from trtflow.system import files, gpu
from trtflow.system.timing_lock import TimingLock
from trtflow.system.worker import set_up_own_process

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
HAS_GPU = bool(gpu.all_gpus())
RIGHT = "verified" if HAS_GPU else "unverified"
QUICK = ["benchmark.seconds=0.02", "benchmark.warmup=0"]


STARTED = time.monotonic()
SHIPPED = {
    Choices(Files((shipped("conf"),), "trtflow"), chosen)
    for chosen in [(), *[(f"pipeline='{file.stem}'",) for file in shipped("pipelines").iterdir()]]
}
_composed = {}


def pytest_addoption(parser):
    parser.addoption("--slow-until", type=float, help="seconds after which no slow test starts")


def pytest_collection_modifyitems(config, items):
    set_up_own_process()  # or garbage collection takes a twentieth of the tests' time
    if config.getoption("--slow-until") is not None:
        items.sort(key=lambda item: bool(item.get_closest_marker("slow")))


def pytest_runtest_setup(item):
    limit = item.config.getoption("--slow-until")
    if item.get_closest_marker("slow") and limit is not None and time.monotonic() - STARTED > limit:
        pytest.skip("is slow, and the time for those has passed")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("no_gpu") and HAS_GPU:
        pytest.skip("is about machines without a GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    for name in [
        name for name in os.environ if name.startswith("MLFLOW_") and "TELEMETRY" not in name
    ]:
        del os.environ[name]
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("xdg"))


@pytest.fixture(autouse=True)
def _share_the_gpu(request):
    lock = TimingLock("the tests' GPU memory")
    share = lock.alone if request.node.get_closest_marker("whole_gpu") else lock.working
    with share() if HAS_GPU else nullcontext():
        yield


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """Every test works in an empty folder, with none of an earlier test's modules."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def _compose_shipped_pipelines_once(request, monkeypatch):
    """Hydra would spend a fifth of the tests' time on the same few files."""
    compose = Choices.compose

    def once(choices):
        is_shipped = choices in SHIPPED and not Path("pipelines").exists()
        if is_shipped and choices not in _composed:
            _composed[choices] = compose(choices)
        return _composed[choices] if is_shipped else compose(choices)

    if request.module.__name__ != "test_hydra":
        monkeypatch.setattr(Choices, "compose", once)


def run(*overrides):
    """An untracked run that skips the benchmark, unless the overrides say otherwise."""
    return trtflow.run(_quick(overrides), quiet=True)


def _quick(overrides):
    words = [str(word) for word in overrides]
    plain = not any(word.startswith(("pipeline=", "benchmark.", "config=")) for word in words)
    return ["tracking.enabled=false", *["~stages.benchmark"] * plain, *words]


@pytest.fixture(params=["onnxruntime", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def build(request):
    """Builds an engine that can run here, and gives its path."""
    return lambda *words: run("pipeline=build", f"backend={request.param}", *words).engine.path


def refused(*overrides):
    """The message of a run that must fail. Any override that it prints must lead further."""
    with pytest.raises(trtflow.TrtflowError) as caught:
        run(*overrides)
    if result := getattr(caught.value, "result", None):
        assert result.status == "failed"
        assert not (result.folder / "model.engine").exists()
    require_progress(_quick(overrides), caught.value)
    return str(caught.value)


def statuses(result):
    return {stage.name: stage.status for stage in result.stages}


def cli(*words, **options):
    command = [sys.executable, "-m", "trtflow", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, path, **options):
    """A server of the test's own on loopback, ended with its children."""
    process = subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )
    try:
        for _ in range(600):
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=2).close()
                break
            except OSError:
                assert process.poll() is None, "the server did not start"
                time.sleep(0.2)
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, 9)
        process.wait()


@pytest.fixture(scope="session")
def made_store(tmp_path_factory):
    """Puts an empty MLflow store at a path. Making one takes MLflow two seconds."""
    empty = tmp_path_factory.mktemp("store") / "mlflow.db"
    mlflow_store.client(f"sqlite:///{empty}")
    return lambda path: files.copy(empty, Path(path))


@contextmanager
def mlflow_server(folder, port=None):
    port = port or free_port()
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
    ]
    command += [
        f"--backend-store-uri=sqlite:///{folder}/server.db",
        f"--artifacts-destination={folder}/files",
    ]
    quiet = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with serving(command, port, "/health", cwd=folder, env=quiet) as process:
        process.uri = f"http://127.0.0.1:{port}"
        yield process


@pytest.fixture(scope="session")
def server(tmp_path_factory, made_store):
    folder = tmp_path_factory.mktemp("server")
    made_store(folder / "server.db")
    with mlflow_server(folder) as process:
        yield process.uri
