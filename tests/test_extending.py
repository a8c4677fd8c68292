"""No stage and no backend is privileged."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import graphs
import trtflow
from conftest import QUICK, refused, run, statuses
from trtflow.sources.mlflow_worker import mlflow_worker

CPU = "backend=onnxruntime"
TUNE = ["pipeline=tune", CPU, "tune.precisions=[fp32,fp16]"]
MINE = """
from trtflow.artifacts import *
from trtflow.stages import benchmark, build, convert, validate

def lower(m: Model, n: Network, p: Profiles, s: Settings, c: Context) -> Network:
    return convert.convert(m, n, p, s, c)

def make(m: Model, n: Network, p: Profiles, s: Settings, c: Context) -> Plan:
    return build.build(m, n, p, s, c)

def check(e: Engine, m: Model, s: Settings, c: Context) -> Validation:
    return validate.validate(e, m, None, s, c)

def time(e: Engine, m: Model, s: Settings, c: Context) -> Benchmark:
    return benchmark.benchmark(e, m, s, c)

def same(n: Network) -> Network:
    return n

def nothing() -> None: ...
"""
NAMES = {
    "parse": "read",
    "profile": "ranges",
    "convert": "lower",
    "build": "make",
    "serialize": "save",
    "validate": "check",
    "benchmark": "clock",
}
DOCS = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
BACKEND = DOCS.partition("# acme_backend.py")[2].partition("```")[0]


@pytest.fixture(autouse=True)
def mine():
    Path("mine.py").write_text(MINE)


@pytest.fixture
def renamed():
    stages = {new: {"_target_": f"trtflow.stages.{old}.{old}"} for old, new in NAMES.items()}
    stages["clock"] |= {"seconds": 0.02, "warmup": 0}
    Path("renamed.yaml").write_text(yaml.safe_dump({"stages": stages}, sort_keys=False))
    return ["pipeline=renamed.yaml", CPU]


@pytest.mark.slow
def test_tuning_with_stages_that_have_no_settings():
    replaced = {"convert": "lower", "build": "make", "validate": "check"}
    words = [f"stages.{name}._target_=mine.{function}" for name, function in replaced.items()]
    words += ["+stages.note._target_=mine.nothing", "note.after=tune"]
    result = run(*TUNE, *words, *QUICK)
    assert result.status == "verified" and result.metrics["tune.trials"] == 2
    assert "note" in statuses(run(f"config={result.folder}/winner.yaml"))


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        ("stages.benchmark._target_=mine.time", "the setting `shapes`"),
        ("~stages.validate", "gives a Validation"),
        ("stages.convert._target_=mine.nothing", "needs the convert stage"),
    ],
)
def test_tuning_says_what_a_stage_lacks(word, reason):
    assert reason in refused(*TUNE, word)


@pytest.mark.slow
def test_a_converter_that_converts_nothing_does_not_pass_for_fp16():
    word = "stages.convert._target_=mine.same"
    facts = run(*TUNE, word, *QUICK).description.facts
    assert facts["winner"].startswith("fp32") and "no stage converted" in facts["trial: fp16"]
    assert "the engine is fp32" in run(CPU, word, "precision=fp16").warnings[-1]


@pytest.mark.slow
def test_renamed_stages_tune_and_reproduce(renamed):
    search = ["+stages.search._target_=trtflow.tuning.stage.tune", "search.after=ranges"]
    tuned = run(*renamed, *search, "search.precisions=[fp16]", "lower.fp32=[Relu]")
    assert tuned.status == "verified"
    assert run(f"config={tuned.folder}/winner.yaml").engine.sha256 == tuned.engine.sha256
    assert run("pipeline=reproduce", f"run={tuned.folder}").metrics["identical"]


def test_renamed_stages_are_checked_early_and_their_advice_works(renamed):
    np.savez("d.npz", x=graphs.noise(16, 32))
    words = [*renamed, graphs.dense(), "+dims.batch=4"]
    assert refused(*words, "clock.shapes=[x:9x32]").startswith("ranges:")
    advice = refused(*words, "data=d.npz", "precision=int8").rpartition("  ")[2]
    assert advice == "check.tolerance=0.05"
    assert run(*words, "data=d.npz", "precision=int8", *shlex.split(advice)).status == "verified"
    built = run(*words[:1], *words[2:], "+ort.trt_max_workspace_size=1073741824")
    assert built.config["stages"]["make"]["workspace"] == 2**30


@pytest.mark.slow
def test_a_backend_from_outside_the_package():
    Path("acme_backend.py").write_text(BACKEND)
    Path("acme-1.0.dist-info").mkdir()
    Path("acme-1.0.dist-info/METADATA").write_text("Name: acme\nVersion: 1.0\n")
    entry = "[trtflow.backends]\nreference = acme_backend:Reference\n"
    Path("acme-1.0.dist-info/entry_points.txt").write_text(entry)
    mlflow_worker.close()  # an earlier test's lacks this folder on its path
    words = [graphs.dense(), "+dims.batch=[1,2,4]", "backend=reference", *QUICK]
    result = run(*words, "tracking.enabled=true", "register=mine@live")
    assert (result.status, result.engine.path.name) == ("verified", "model.pb")
    x = graphs.noise(3, 32)
    with trtflow.load("models:/mine@live") as engine:
        assert graphs.error(engine(x)["y"], graphs.answer({"x": x})["y"]) < 1e-5
    assert run("pipeline=verify", f"engine={result.folder}", *QUICK).status == "verified"
    assert run("pipeline=tune", *words).status == "verified"
    run("pipeline=export", f"engine={result.folder}", "export.dir=triton")
    assert "acme-backend" in Path("triton/model/1/requirements.txt").read_text()
    assert "builds only fp32" in refused(*words, "precision=fp16")
    assert 'Did you mean "reference"' in refused("backend=referense")


def test_a_stage_may_have_the_name_of_a_group_of_settings():
    Path("own.py").write_text("""
from trtflow.artifacts import Context
def scale(context: Context, *, size: float = 1) -> None:
    context.log_metric("size", size)
""")
    Path("p.yaml").write_text(
        "extends: build\nstages:\n  preprocess: {_target_: own.scale, size: 0.5}"
    )
    assert run("pipeline=p.yaml").metrics == {"size": 0.5}
    assert run("pipeline=p.yaml", "stages.preprocess.size=2.5").metrics == {"size": 2.5}


def test_a_stage_gets_a_converted_graph_as_one_file_that_onnx_loads():
    Path("keep.py").write_text(
        "import shutil\nfrom trtflow.artifacts import Network\n"
        "def keep(network: Network) -> None:\n    shutil.copy(network.path, 'kept.onnx')\n"
    )
    stage = ["+stages.keep._target_=keep.keep", "keep.after=convert"]
    model = graphs.write(
        "(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=graphs.noise(64, 64)
    )
    for _ in range(2):  # the second time from the cache
        run(model, CPU, "precision=fp16", "pipeline=build", *stage)
        assert len(onnx.load("kept.onnx").graph.initializer[0].raw_data) == 2 * 64 * 64
