"""A Hydra team's habits."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from mlflow import MlflowClient

import graphs
import trtflow
from conftest import QUICK, cli, refused, run, statuses

CPU = ["backend=onnxruntime", "tracking.enabled=false", *QUICK]
GLOBAL = "# @package _global_\n"


def write(**files):
    for name, text in files.items():
        path = Path(*name.split("__")).with_suffix(".yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def config(*words):
    return run("pipeline=build", *words).config


def shown(*words):
    done = cli(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("word", ["experiment=mine", "+experiment=mine"])
def test_an_experiment_in_the_working_folder(word):
    write(conf__experiment__mine=GLOBAL + "seed: 010\nbuild: {workspace: 1GiB}\ndims: {batch: 2}")
    found = config(word, "dims.batch=3")
    assert (found["seed"], found["dims"]) == (10, {"batch": 3})
    assert found["stages"]["build"]["workspace"] == 2**30
    assert "mine" in refused("experiment=mien")


def test_own_groups_with_their_packages_and_values():
    write(
        conf__dims__small="batch: [1, 2, 3]",
        conf__build__roomy="workspace: 2GiB",
        conf__site__lab="seed: 7",
        conf__trtflow="defaults: [{site: lab}, _self_]\nseed: ${site.seed}",
    )
    found = config("+dims=small", "build=roomy")
    assert (found["seed"], found["dims"]) == (7, {"batch": [1, 2, 3]})
    assert found["stages"]["build"]["workspace"] == 2**31 and "site" not in found
    assert config("site.seed=8")["seed"] == 8
    assert config("seed=1")["seed"] == 1
    assert 'Did you mean "site.seed"' in refused("site.sead=1")


def test_a_group_file_that_lacks_its_package_is_refused():
    write(conf__experiment__a="seed: 1", conf__hw__b="name: x\nprecision: fp16")
    assert "@package _global_" in refused("experiment=a")
    assert "hw.precision has no effect" in refused("hw=b", "+tracking.experiment='${hw.name}'")


def test_a_shared_file_may_set_the_stages_of_other_pipelines():
    write(
        conf__trtflow="validate: {tolerance: 0.1}\ntune: {seconds: 5}\nseed: ${build.max_aux_streams}"
    )
    assert config("build.max_aux_streams=3")["seed"] == 3
    assert run("pipeline=inspect", "seed=0").description
    assert "does not have" in refused("pipeline=build", "validate.tolerance=1")
    write(conf__trtflow="tune: {secnds: 5}")
    assert 'Did you mean "tune.seconds"' in refused()


def test_a_misspelled_model_lists_the_group_and_variables_are_set():
    write(conf__model__resnet=GLOBAL + "model: m.onnx")
    assert "resnet" in refused("model=resent")
    Path("mine.py").write_text(
        "import os\ndef see() -> None:\n    assert os.environ['SITE'] == '1'"
    )
    run("pipeline=build", "+stages.see._target_=mine.see", "+hydra.job.env_set.SITE=1")
    assert "SITE" not in os.environ


def test_another_applications_conf_changes_nothing():
    write(conf__config="epochs: 3", conf__model__resnet="depth: 50", conf__data__coco="size: 1")
    assert config(graphs.dense(), "+dims.batch=1")["model"] == "m.onnx"


@pytest.mark.parametrize(
    "flags",
    [
        ["--config-path", "elsewhere", "--config-name", "team"],
        ["-cd", "elsewhere", "-cn", "team.yaml"],
        ["--config-dir=elsewhere", "+experiment=quick"],
    ],
)
def test_config_flags_and_the_saved_command(flags):
    write(elsewhere__team="seed: 4", elsewhere__experiment__quick=GLOBAL + "seed: 4")
    result = run("pipeline=build", *flags)
    assert result.config["seed"] == 4 == run(*result.overrides).config["seed"]
    assert "no folder" in refused("--config-dir", "nowhere")


def test_later_files_win_whichever_way_they_spell_a_setting():
    write(
        conf__main="defaults: [base, _self_]\nstages: {build: {max_aux_streams: 2}}\nseed: 2",
        conf__base="build.max_aux_streams: 1\nseed: 1\npipeline: inspect",
        conf__experiment__e=GLOBAL + "seed: 3\npipeline: build",
    )
    result = run("-cn", "main", "experiment=e", "pipeline=build")
    assert (result.config["seed"], result.config["stages"]["build"]["max_aux_streams"]) == (3, 2)
    assert yaml.safe_load(shown("-cn", "main", "experiment=e", "--cfg"))["pipeline"] == "build"


def test_a_defaults_list_in_a_config_file():
    write(
        runs__a="defaults: [shared, {pipeline: build}, {experiment: e}, _self_]\nseed: 5",
        runs__shared="seed: 1\ndims: {batch: 2}",
        runs__b="seed: 6",
        conf__experiment__e=GLOBAL + "precision: fp16\nseed: 2",
    )
    result = run("config=runs/a.yaml")
    assert "validate" not in statuses(result)
    assert [result.config[key] for key in ("seed", "dims", "precision")] == [
        5,
        {"batch": 2},
        "fp16",
    ]
    assert config("config=runs/b.yaml", "experiment=e")["seed"] == 6


def test_hydras_own_interpolations_and_mandatory_values():
    write(conf__main="tracking: {experiment: '${hydra:job.name}-${precision}'}\nseed: ???")
    assert config("-cn", "main", "seed=1")["tracking"]["experiment"] == "trtflow-fp32"
    assert "seed: Missing mandatory" in refused("-cn", "main")


def test_cfg_package_and_info_show_no_secret():
    write(conf__main="tracking: {uri: 'http://me:hunter2@host'}\nvalidate: {tolerance: 0.3}")
    assert (
        yaml.safe_load(shown("-cn", "main", "--cfg", "job", "-p", "validate"))["tolerance"] == 0.3
    )
    assert "BasicLauncher" in shown("--cfg", "hydra", "--package", "hydra.launcher")
    info = shown("-cn", "main", "pipeline=build", "seed=3", "--info")
    assert "pipeline/build" in info and "seed: 3" in info and "hunter2" not in info


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("trtflow pipeline=t", "pipeline=tune"),
        ("python -m trtflow +dims.batch=1 experiment=mine validate.tol", "validate.tolerance="),
        ("trtflow experiment=mine", "experiment=mine"),
    ],
)
def test_tab_completion(line, offered):
    write(conf__experiment__mine=GLOBAL + "seed: 1")
    assert cli("-sc", "query=bash", env=os.environ | {"COMP_LINE": line}).stdout.split() == [
        offered
    ]


def test_a_fixed_run_dir_holds_only_the_latest_run_and_loses_none():
    words = ["pipeline=build", "hydra.run.dir=ci/${precision}-${hydra.job.name}"]
    first = run(*words)
    assert first.folder == Path("ci/fp32-trtflow").absolute()
    assert "no range" in refused(*words, graphs.dense())
    (earlier,) = Path("outputs").glob("2*/*")
    assert trtflow.Result.read(earlier).engine.sha256 == first.engine.sha256


def test_a_run_dir_that_holds_the_store_is_refused():
    words = ["hydra.run.dir=ci", "tracking.enabled=true", "tracking.uri=sqlite:///ci/mlflow.db"]
    assert "holds the MLflow store" in refused(*words)


def test_a_main_config_ending_in_yml_and_pythons_none_are_refused():
    assert "register=null" in refused(graphs.dense(), "register=None")
    Path("conf").mkdir()
    Path("conf/trtflow.yml").write_text("precision: fp16")
    assert "trtflow.yaml" in refused()


def test_a_run_dir_that_holds_anything_else_is_refused():
    write(notes__mine="keep: me")
    assert "other files" in refused("hydra.run.dir=notes")
    assert "working folder" in refused("hydra.run.dir=.")
    run("pipeline=build", "hydra.run.dir=ci")
    assert "engine=ci" in refused("pipeline=verify", "engine=ci", "hydra.run.dir=ci")
    assert Path("ci/model.engine").exists()


@pytest.mark.parametrize("word", ["hydra.job.chdir=true", "hydra.sweep.subdir=x"])
def test_what_would_be_ignored_is_refused(word):
    assert word.partition("=")[0] in refused(word)


@pytest.mark.slow
def test_a_sweep_from_a_config_into_a_fixed_dir_resumes():
    write(conf__main="hydra: {mode: MULTIRUN, sweep: {dir: ci}, sweeper: {params: {seed: '1,2'}}}")
    shown("-cn", "main", "hydra/launcher=parallel", *CPU)
    shutil.rmtree("ci/1")
    results = trtflow.sweep(["resume=ci"], quiet=True)
    assert results.ok and results.names == ["seed=1", "seed=2"]


@pytest.mark.slow
def test_optuna_minimizes_the_objective():
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    params = "{+dims.batch: 'choice(1,4096)', validate.tolerance: 'choice(0.1)'}"
    sweeper = f"{{n_trials: 8, n_jobs: 1, sampler: {{seed: 0}}, params: {params}}}"
    write(
        conf__main=f"defaults: [_self_, override hydra/sweeper: optuna]\nhydra.sweeper: {sweeper}"
    )
    results = trtflow.sweep(["-cn", "main", graphs.dense(), *CPU, "seed=0,-1"], quiet=True)
    found = yaml.safe_load((results.folder / "optimization_results.yaml").read_text())
    assert found["best_value"] == results.best.objective == min(each.objective for each in results)
    assert results.best.config["dims"] == {"batch": 1}
    assert {each.status for each in results} == {"verified", "failed"}


@pytest.mark.slow
def test_models_that_share_one_name_are_not_registered_and_the_reason_is_true():
    graphs.dense()
    graphs.write("(float[batch,4] x) => (float[batch,4] z) { z = Tanh(x) }", "n.onnx")
    words = ["model=m.onnx,n.onnx", "+dims.batch=2", "backend=onnxruntime", "register=one", *QUICK]
    done = cli("-m", *words)
    assert done.returncode == 1 and "its own `register`" in done.stdout


@pytest.mark.slow
def test_the_team_example():
    shutil.copytree(Path(__file__).parents[1] / "examples" / "team", "team")
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    variables["GATE"] = "gate.slowdown=100"  # tests share the machine
    subprocess.run([sys.executable, "make_models.py"], cwd="team", check=True)
    for _ in range(2):
        command = ["bash", "team/ci.sh", "backend=onnxruntime", *QUICK]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert done.stdout.count("passed") == 2
    store = f"sqlite:///{Path.cwd()}/team/outputs/mlflow.db"
    for name in ("classifier", "embedder"):
        assert (
            int(MlflowClient(store, store).get_model_version_by_alias(name, "production").version)
            == 2
        )
        with trtflow.load(f"models:/{name}@production", tracking_uri=store) as engine:
            assert engine.outputs[0].name == f"{name}_output"
