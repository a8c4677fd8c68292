"""What shortens the wait for an engine: work that is done ahead, once, or not at all."""

import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import graphs
import trtflow
from conftest import QUICK, refused, run, statuses
from trtflow.flow.cache import Cache
from trtflow.flow.hooks import Hook
from trtflow.measure import checking, independence
from trtflow.measure.reference import Reference
from trtflow.system import gpu
from trtflow.system.worker import Crashed, Worker


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1]


class Stages(Hook):
    def stage_started(self, name):
        self.now = name


@pytest.fixture
def patient_builder(monkeypatch):
    """The builder takes as long as there is other work."""
    wait = Worker.wait

    def after_all_work(self, meanwhile=None, **options):
        list(meanwhile or ())
        return wait(self, **options)

    monkeypatch.setattr(Worker, "wait", after_all_work)


@pytest.mark.usefixtures("patient_builder")
@pytest.mark.parametrize(("cache", "where"), [("true", "build"), ("false", "validate")])
def test_references_are_computed_while_the_builder_works(monkeypatch, cache, where):
    stages, computed, compute = Stages(), set(), Reference.compute
    monkeypatch.setattr(
        Reference, "compute", lambda *call: computed.add(stages.now) or compute(*call)
    )
    words = [graphs.dense(), "+dims.batch=[1,8,16]", f"cache.enabled={cache}"]
    words += ["~stages.batching", "~stages.benchmark", "tracking.enabled=false"]
    assert trtflow.run(words, quiet=True, hooks=[stages]).validation.passed
    assert computed == {where}


@pytest.mark.usefixtures("patient_builder")
def test_a_fault_in_a_head_start_is_not_the_builds(monkeypatch):
    tried = []
    monkeypatch.setattr(checking, "compute_references", lambda *_: tried.append(True) or 1 / 0)
    result = run(graphs.dense(), "+dims.batch=8")
    assert tried and statuses(result)["build"] == "done" and result.validation.passed


def test_other_work_ends_with_the_workers_answer_or_its_time():
    def endless():
        while True:
            yield time.sleep(0.01)

    with Worker() as worker:
        assert worker.call("math.sqrt", 4, meanwhile=endless()) == 2
        with pytest.raises(Crashed, match="did not finish"):
            worker.call("time.sleep", 60, meanwhile=endless(), timeout=0.1)


def test_an_answer_in_time_counts_however_long_the_other_work_takes():
    def one_long_step():
        yield time.sleep(0.6)

    with Worker() as worker:
        worker.call("math.sqrt", 1)
        worker.call("time.sleep", 0.05, meanwhile=one_long_step(), timeout=0.4)
        assert worker.call("math.sqrt", 4, timeout=30) == 2


@pytest.mark.usefixtures("patient_builder")
def test_the_reference_is_released_with_validation(monkeypatch):
    made, make = weakref.WeakSet(), Reference.__init__
    monkeypatch.setattr(Reference, "__init__", lambda *call: made.add(call[0]) or make(*call))
    alive = {}

    class Count(Hook):
        def stage_started(self, name):
            alive[name] = len(made)

    trtflow.run(
        [graphs.dense(), "+dims.batch=8", "tracking.enabled=false", *QUICK],
        quiet=True,
        hooks=[Count()],
    )
    assert (alive["validate"], alive["benchmark"]) == (1, 0)


def test_ranges_with_the_same_sizes_share_their_proof(monkeypatch):
    proofs, rows = [], independence._Tests.rows
    monkeypatch.setattr(
        independence._Tests, "rows", lambda *call: proofs.append(True) or rows(*call)
    )
    words = ["pipeline=build", "backend=onnxruntime", graphs.dense()]
    counts = []
    for bounds in ("[1,1,8]", "[1,4,8]", "[1,3,8]", "[2,4,8]"):
        assert run(*words, f"+dims.batch={bounds}").batching.rows
        counts.append(len(proofs))
    assert counts == [1, 1, 2, 3]


def test_callers_check_a_cached_entry_side_by_side(work, monkeypatch):
    both, read = threading.Barrier(2, timeout=5), Cache._read
    with Cache(work, 1e9) as cache, ThreadPoolExecutor(2) as pool:
        cache.get_or_make("key", lambda _: "value")
        monkeypatch.setattr(Cache, "_read", lambda *call: [both.wait(), read(*call)][1])
        found = pool.map(cache.get_or_make, ["key"] * 2, [None] * 2)
        assert list(found) == [("value", True)] * 2


def test_sympy_is_imported_only_once_a_dimension_needs_it():
    words = [graphs.dense(), "pipeline=inspect"]
    code = f"""
import sys, trtflow
trtflow.run({words})
had = "sympy" in sys.modules
import onnx_ir, sympy.printing.precedence
twice = onnx_ir.SymbolicDim("n") * 2
print(had, twice.evaluate({{"n": 4}}), sympy.Symbol("n") + 1)
"""
    assert python(code) == "False 8 n + 1"


def test_a_variants_worker_imports_no_hydra():
    assert python("import sys, trtflow.sweeps.task; print('hydra' in sys.modules)") == "False"


def inspect_on_four_cores(model):
    """The exit message, and whether the command's own process imported ONNX."""
    code = f"""
import sys
from trtflow import cli
cli.cores, sys.argv[1:] = lambda: 4, [{model!r}, "pipeline=inspect", "hydra.run.dir=out"]
try:
    cli.main()
except SystemExit as exit:
    print(exit)
print("onnx" in sys.modules)
"""
    return python(code).splitlines()


def test_the_command_inspect_leaves_onnx_to_a_worker():
    text = "(float[n,300] x) => (float[n,257] y) { y = MatMul(x, w) }"
    model = graphs.write(text, w=graphs.noise(300, 257))
    assert inspect_on_four_cores(model)[-1] == "False"
    here = run("pipeline=inspect", model, "cache.enabled=false")
    assert trtflow.Result.read("out").description == here.description


@pytest.mark.slow
def test_a_file_that_the_worker_cannot_read_gets_the_usual_error():
    Path("cut.onnx").write_bytes(b"\x08")
    inspect_on_four_cores("model=cut.onnx")
    assert trtflow.Result.read("out").error.message in refused("pipeline=inspect", "model=cut.onnx")


def test_describing_a_model_does_not_start_cuda(monkeypatch):
    monkeypatch.setattr(gpu, "all_gpus", lambda: pytest.fail("it asked for the GPUs"))
    monkeypatch.setattr(gpu, "start", lambda: pytest.fail("it started CUDA"))
    result = run("pipeline=inspect", graphs.dense())
    assert result.description.inputs and Path(result.folder, "result.json").exists()


@pytest.mark.usefixtures("patient_builder")
@pytest.mark.parametrize("batch", [1, 3, 8])
def test_the_head_start_computes_the_further_samples_and_no_others(monkeypatch, batch):
    stages, computed, compute = Stages(), [], Reference.compute
    monkeypatch.setattr(
        Reference, "compute", lambda *call: computed.append(stages.now) or compute(*call)
    )
    words = [graphs.dense(), f"+dims.batch={batch}", "~stages.benchmark", "tracking.enabled=false"]
    cases = trtflow.run(words, quiet=True, hooks=[stages]).validation.cases
    assert computed == ["build"] * sum(each.calls for each in cases)


def test_mlflows_worker_opens_a_store_without_fastapi():
    code = """
import sys
from trtflow.sources import mlflow_worker
mlflow_worker.prepare()
imported = "mlflow" in sys.modules
import mlflow.store.tracking.sqlalchemy_store
print(imported, "fastapi" in sys.modules, __import__("fastapi").__name__)
"""
    assert python(code) == "True False fastapi"
