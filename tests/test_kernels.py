"""Kernels that are compiled ahead, and shared between the engines of one graph."""

import shutil
from pathlib import Path

import pytest

import graphs
import trtflow
from conftest import run
from graphs import noise
from trtflow.backends.tensorrt import library
from trtflow.measure import precompiling
from trtflow.records.manifest import kernels_path
from trtflow.runtime import kernels
from trtflow.runtime.compiling import Compiler
from trtflow.system.timing_lock import TimingLock

on_rtx = pytest.mark.skipif(
    library.find(None).name != "rtx", reason="standard TensorRT compiles its kernels in the build"
)


def convolutions(seed=0):
    return graphs.write(
        """(float[batch,32,28,28] x) => (float[batch,64,28,28] y) {
            a = Conv<pads=[1,1,1,1]>(x, p)
            b = Relu(a)
            y = Conv(b, q)
        }""",
        p=noise(64, 32, 3, 3, scale=0.05, seed=seed),
        q=noise(64, 64, 1, 1, scale=0.1),
    )


@pytest.fixture
def compiled(monkeypatch):
    """The batch size of each step that this process compiles; None for a range as a whole."""
    sizes, compile_step = [], Compiler._compile

    def noted(self, step):
        sizes.append(step.shapes and step.shapes[0][0])
        return compile_step(self, step)

    monkeypatch.setattr(Compiler, "_compile", noted)
    return sizes


def loads_without_compiling(result):
    trtflow.load(result.engine.path, kernel_cache="unused").close()
    return not list(Path("unused").glob("*"))


def shipped_bytes(result):
    return kernels_path(result.engine.path).stat().st_size


@pytest.mark.gpu
@on_rtx
def test_engines_of_one_graph_compile_each_size_once(compiled):
    model = convolutions()
    run(model, "+dims.batch=2")
    run(model, "+dims.batch=[1,1,4]")
    assert compiled == [2, None, 1, 4]
    shared = run(model, "+dims.batch=[1,4,4]")
    assert compiled[4:] == [None]
    assert shared.status == "verified" and loads_without_compiling(shared)
    alone = run(model, "+dims.batch=[1,4,4]", "cache.enabled=false")
    assert shipped_bytes(shared) == pytest.approx(shipped_bytes(alone), rel=0.02)
    assert run(model, "+dims.batch=1").status == "verified" and len(compiled) == 9
    run(convolutions(seed=1), "+dims.batch=1")
    assert len(compiled) == 10


@pytest.mark.gpu
@on_rtx
def test_workers_compile_what_validation_runs(monkeypatch):
    monkeypatch.setattr(precompiling, "most_workers", lambda *_: 2)
    saved = []
    monkeypatch.setattr(
        kernels.KernelFile,
        "save",
        lambda self: saved.append(len(self._engine.kernels()) - self._size),
    )
    result = run(convolutions(), "+dims.batch=[1,4,8]")
    assert result.status == "verified" and saved == [0]


@pytest.mark.gpu
@on_rtx
def test_a_damaged_step_is_compiled_again(compiled):
    model = convolutions()
    run(model, "+dims.batch=[1,1,2]")
    for file in Path("outputs/cache").rglob("*.kernels"):
        file.write_bytes(file.read_bytes()[:-9])
    again = run(model, "+dims.batch=[1,2,2]")
    assert compiled == [None, 1, 2] * 2
    assert again.status == "verified" and loads_without_compiling(again)


@pytest.mark.gpu
@on_rtx
def test_verifying_keeps_the_kernels_that_came_with_the_engine(compiled):
    built = run(convolutions(), "+dims.batch=[1,2,4]")
    shutil.rmtree("outputs/cache")
    compiled.clear()
    again = run("pipeline=verify", f"engine={built.folder}", "~stages.benchmark")
    assert compiled == [None] and shipped_bytes(again) == shipped_bytes(built)


@pytest.mark.gpu
@on_rtx
def test_an_encrypted_engines_kernels_are_not_left_in_the_cache(monkeypatch):
    monkeypatch.setenv("TRTFLOW_ENCRYPTION_KEY", "k" * 32)
    monkeypatch.setattr(precompiling, "most_workers", lambda *_: 2)
    result = run(convolutions(), "+dims.batch=[1,2,4]")
    assert result.status == "verified"
    assert [file.absolute() for file in Path().rglob("*.kernels")] == [
        kernels_path(result.engine.path)
    ]


def test_variants_that_work_at_once_share_the_cores(monkeypatch, work):
    monkeypatch.setattr(precompiling, "cores", lambda: 16)
    monkeypatch.setattr(precompiling, "_BYTES_A_WORKER", 1)
    mine, other, sizes = TimingLock(str(work)), TimingLock(str(work)), (2**22, 0, 2**31)
    assert precompiling.most_workers(*sizes, None) == 15
    assert precompiling.most_workers(2**22, 2**27, 2**31, None) == 3
    with mine.working():
        with other.working():
            assert precompiling.most_workers(*sizes, mine) == 7
        assert precompiling.most_workers(*sizes, mine) == 15
