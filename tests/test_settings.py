"""What users type: overrides, YAML, pipelines and their own stages."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import graphs
import trtflow
from conftest import cli, refused, run, statuses
from trtflow.entry.arguments import prepare
from trtflow.entry.compose import compose
from trtflow.entry.job import Job

STAGES = """
from dataclasses import dataclass
from trtflow.artifacts import Context, Engine, Network

@dataclass(frozen=True)
class Count:
    nodes: int

def gate(engine: Engine, *, limit_mb: float) -> None:
    if engine.path.stat().st_size > limit_mb * 1e6:
        raise ValueError("engine too large")

def count(network: Network) -> Count:
    return Count(sum(network.operators.values()))

def note(count: Count, context: Context) -> None:
    context.log_metric("nodes", count.nodes)

def untyped(engine): ...

def liar(network: Network) -> Count:
    return 3
"""
GATE = "+stages.gate._target_=mine.gate"


def job(*words):
    overrides = prepare(words).overrides
    return Job.of(compose(overrides), overrides)


@pytest.fixture
def mine():
    Path("mine.py").write_text(STAGES)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("precison=fp16", 'Did you mean "precision"'),
        ("+precison=fp16", 'Did you mean "precision"'),
        ("tolerance=0.1", 'Did you mean "validate.tolerance"'),
        ("validate.tolerence=1", 'Did you mean "stages.validate.tolerance"'),
        ("cache.max_gigs=1", 'Did you mean "cache.max_gb"'),
        ("~stages.benchmrk", 'Did you mean "benchmark"'),
        ("+stages.biuld.tf32=false", 'Did you mean "build"'),
        ("pipeline=biuld", 'Did you mean "build"'),
        ("precision=fp17", "fp16"),
        ("validate.tolerance=tight", "valid number"),
        ("build.workspace=lots", "byte"),
        ("precision=fp32,fp16", "-m"),
        ("profiles=[{extra_memory_target:1.5}]", "less than or equal to 1"),
        ("profiles=[{dim:{batch:1}}]", 'Did you mean "profiles.0.dims"'),
        ("m.onnx", "model=m.onnx"),
        ("model=", "no value"),
        ("register=name", "built-in"),
        ("register=name@latest", "reserves"),
        ("tune.seconds=5", "pipeline=tune"),
        ("+dims.a*b=1", "shapes.opt"),
        ("cache=off", "group of settings"),
        ("validate.metric=nowhere.f", "cannot import"),
        ("validate.metric_min=1", "needs its metric"),
        ("~stages.profile", "takes Profiles"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(word, message):
    with pytest.raises(trtflow.TrtflowError, match=message):
        trtflow.run([word])
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    "text",
    ["~/a b/modèle (1)/epoch=3.onnx", "a[0],b.onnx", "it's.onnx", "${x}.onnx", "C:\\m\\", "12e34"],
)
def test_paths_are_taken_as_typed_and_survive_the_saved_command(text):
    first = job(f"model={text}")
    assert first.settings.model == text == job(*first.overrides).settings.model


def test_equivalent_spellings():
    plain = job("+dims.batch=[1,2,3]", "precision=fp16", "stages.build.workspace=4294967296")
    other = job("dims.batch=[1, 2, 3]", "+precision=FP16", "build.workspace=4GiB")
    assert plain.settings == other.settings and plain.stages == other.stages


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_as_people_save_it(encoding):
    text = "model: modèle.onnx\r\nprecision: FP16\r\nvalidate.tolerance: 1E-3\r\nbuild: {tf32: no}\r\nseed: 4\r\n"
    Path("c.yaml").write_bytes(text.encode(encoding))
    made = job("config=c.yaml", "seed=5")
    stages = {stage.name: stage.settings for stage in made.stages}
    assert (made.settings.model, made.settings.precision, made.settings.seed) == (
        "modèle.onnx",
        "fp16",
        5,
    )
    assert (stages["validate"]["tolerance"], stages["build"]["tf32"]) == (0.001, False)


def test_an_empty_section_means_the_defaults():
    Path("c.yaml").write_text("validate:\n  # tolerance: 1\ncache:\ndims:\n")
    assert job("config=c.yaml").stages == job().stages


def test_experiment_and_interpolation(monkeypatch):
    monkeypatch.setenv("WHERE", "there")
    made = job("experiment=minilm", "precision=fp32", "output_dir=${oc.env:WHERE}/x")
    assert made.settings.dims["batch_size"] == [1, 8, 32]
    assert (made.settings.precision, made.settings.output_dir) == ("fp32", Path("there/x"))


def test_saved_config_builds_the_same_run():
    first = run(graphs.dense("${a}.onnx"), "+dims.batch=2", "precision=fp16", "~stages.validate")
    again = run(f"config={first.folder}/.hydra/config.yaml")
    assert (
        again.engine.sha256 == first.engine.sha256
        and statuses(again).keys() == statuses(first).keys()
    )


def test_add_place_and_fail_a_stage(mine):
    result = run(GATE, "gate.limit_mb=50", "+stages.gate.after=serialize")
    assert list(statuses(result))[-4:] == ["serialize", "gate", "precompile", "validate"]
    with pytest.raises(trtflow.RunFailed, match="gate: ValueError: engine too large") as caught:
        run(GATE, "+stages.gate.limit_mb=1e-6")
    failed = caught.value.result
    assert failed.engine.path.name == "model.failed.engine" and failed.engine.path.exists()
    assert "mine.py" in (failed.folder / "traceback.log").read_text()


def test_wiring_mistakes(mine):
    assert "+stages.gate.limit_mb=VALUE" in refused(GATE)
    assert "+stages.gate.after=serialize" in refused(GATE, "gate.limit_mb=1", "gate.before=build")
    assert "Annotate it" in refused("+stages.u._target_=mine.untyped")
    assert 'Did you mean "gate"' in refused("+stages.u._target_=mine.gait")
    assert "circle" in refused("build.after=serialize", "serialize.after=build")
    assert "annotation says Count" in refused("+stages.u._target_=mine.liar")
    assert "needs the convert stage" in refused("precision=fp16", "~stages.convert")


def test_own_pipeline_with_own_artifacts(mine):
    stages = {
        "count": {"_target_": "mine.count", "after": "parse"},
        "note": {"_target_": "mine.note"},
    }
    Path("pipelines").mkdir()
    Path("pipelines/counted.yaml").write_text(
        yaml.safe_dump({"extends": "build", "stages": stages})
    )
    for name in ("counted", "pipelines/counted.yaml"):
        result = run(f"pipeline={name}")
        assert result.metrics == {"nodes": 7} and result.status == "unverified"
        assert "validate" not in statuses(result)


def test_installed_package_ships_a_pipeline():
    Path("acme").mkdir()
    Path("acme/__init__.py").write_text(STAGES)
    Path("acme/gated.yaml").write_text(
        "extends: build\nstages: {gate: {_target_: acme.gate, limit_mb: 9}}"
    )
    Path("acme-1.0.dist-info").mkdir()
    Path("acme-1.0.dist-info/METADATA").write_text("Name: acme\nVersion: 1.0\n")
    Path("acme-1.0.dist-info/entry_points.txt").write_text("[trtflow.pipelines]\nacme = acme\n")
    assert statuses(run("pipeline=gated"))["gate"] == "done"


@pytest.mark.slow
def test_runs_inside_a_users_hydra_app():
    Path("app.py").write_text("""
import hydra, trtflow
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

@hydra.main(version_base=None)
def main(config):
    before = GlobalHydra.instance().hydra, HydraConfig.get().runtime.output_dir
    result = trtflow.run(["experiment=minilm", "model=null", "~dims", "pipeline=build", "tracking.enabled=false"])
    assert before == (GlobalHydra.instance().hydra, HydraConfig.get().runtime.output_dir)
    print("app:", result.status, HydraConfig.get().job.name, hydra.compose(overrides=["+a=1"]))

main()
""")
    assert "app: unverified app {'a': 1}" in subprocess.check_output(
        [sys.executable, "app.py"], text=True
    )


def test_command_line():
    assert "validate.tolerance" in cli("precision=fp16", "--help").stdout
    assert yaml.safe_load(cli("seed=3", "--cfg", "job").stdout)["seed"] == 3
    failed = cli(graphs.dense(), "tracking.enabled=false")
    assert (
        failed.returncode == 1
        and "+dims.batch=8" in failed.stderr
        and "Traceback" not in failed.stderr
    )


def test_a_dimension_named_like_a_secret_and_a_secret_that_was_not_saved(mine):
    assert job("+dims.num_token=[1,2,3]").settings.dims == {"num_token": [1, 2, 3]}
    assert "Give it again" in refused(GATE, "gate.limit_mb='***123456'")


@pytest.mark.slow
def test_a_forked_child_shares_no_worker_and_does_not_hold_up_the_exit():
    script = """
import multiprocessing, os, time, trtflow
def build(seed):
    return trtflow.run(["pipeline=build", f"+dims.batch={seed}"], quiet=True).mlflow.run_id
build(1)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert len(set(pool.map(build, [2, 3]))) == 2
if not os.fork():
    os.close(1)
    time.sleep(5)
    os._exit(0)
print(time.time())
"""
    ended = float(subprocess.check_output([sys.executable, "-c", script], timeout=100))
    assert time.time() - ended < 4


@pytest.mark.parametrize("size", ["1<<30", "2**30", "4GiB*2", "1e30", "99999999999999TiB"])
def test_a_size_is_read_whole_or_refused(size):
    assert refused(f"build.workspace={size}").startswith("stages.build.workspace=")


def test_digits_in_yaml_are_decimal_or_text():
    Path("c.yaml").write_text(
        "dims: {batch: [001, 016, 032]}\nseed: 010\ntracking: {experiment: 12:30}"
    )
    result = run("config=c.yaml", "pipeline=build", graphs.dense())
    assert [result.profiles[0].at(corner)["x"][0] for corner in ("min", "opt", "max")] == [
        1,
        16,
        32,
    ]
    assert (result.config["seed"], result.config["tracking"]["experiment"]) == (10, "12:30")


@pytest.mark.parametrize("key", ["validate.max_drop", "validate.waive", "convert.fp32"])
def test_null_empties_a_list(key):
    stage, name = key.split(".")
    job = Job.of(compose([f"stages.{key}=null"]), ())
    assert next(each for each in job.stages if each.name == stage).settings[name] == ()
