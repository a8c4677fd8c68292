import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient

import graphs
import trtflow
from conftest import HAS_GPU, QUICK, refused, run, statuses
from graphs import noise
from trtflow.artifacts import Description
from trtflow.records.manifest import open_engine
from trtflow.report.summary import summarize
from trtflow.sources import lookup
from trtflow.tuning.blame import blame

TUNE = ["pipeline=tune", "+dims.batch=[1,4,8]", *QUICK]
HERE = f"backend={'tensorrt' if HAS_GPU else 'onnxruntime'}"


@pytest.mark.no_gpu
@pytest.mark.slow
def test_refuses_to_rank_tensorrt_engines_without_a_gpu():
    assert "backend=onnxruntime" in refused(*TUNE)


@pytest.mark.slow
def test_winner_its_yaml_its_children_and_resuming(server):
    np.savez("d.npz", x=noise(32, 32))
    words = [
        *TUNE,
        HERE,
        graphs.dense(),
        "data=d.npz",
        "tracking.enabled=true",
        f"tracking.uri={server}",
    ]
    result = run(*words, "tune.traffic=[{dims:{batch:2},weight:3},{shapes:x:8x32}]")
    assert result.status == "verified" and result.validation.tolerance == 0.01
    assert [point.batch for point in result.benchmark.points] == [2, 8]
    assert result.profiles[0]["x"].min == (1, 32) and (result.folder / "report.html").exists()
    assert int(result.validation.outputs[0].worst_sample.split()[1]) % 4 == 2  # a held-out row
    direct = run(f"config={result.folder}/winner.yaml", "output_dir=fresh")
    assert (direct.status, direct.conversion, direct.profiles) == (
        "verified",
        result.conversion,
        result.profiles,
    )
    client, trials = MlflowClient(server), lookup.results_in(result.folder)
    parents = {
        client.get_run(t.mlflow.run_id).data.tags["mlflow.parentRunId"] for t in trials.values()
    }
    assert parents == {result.mlflow.run_id} and len(trials) >= 4

    shutil.rmtree(result.folder / "1")
    (resumed,) = trtflow.sweep([f"resume={result.folder}"], quiet=True)
    redone = [
        name
        for name, t in lookup.results_in(result.folder).items()
        if name in trials and t.started != trials[name].started
    ]
    assert redone == [list(trials)[1]] and resumed.mlflow.run_id == result.mlflow.run_id
    assert statuses(resumed)["tune"] == "done"  # its timings never come from the cache
    assert run("pipeline=reproduce", f"run={result.folder}").status == "verified"


@pytest.mark.slow
def test_rounding_is_mended_with_few_nodes():
    result = run(*TUNE, HERE, graphs.with_offset(), "tune.precisions=[fp16]")
    kept = {each.node for each in result.conversion.kept}
    assert result.status == "verified" and result.conversion.arithmetic["fp16"] > 0.9
    assert not kept or {"to_up", "to_v3"} == kept  # a GPU may fuse the two and round only once
    assert all(f"kept higher: {node}" in result.description.facts for node in kept)
    assert kept or HAS_GPU
    page = (result.folder / "report.html").read_text()
    assert "m.onnx" in page and "an error of 0.01 at most" in page and "latency" in page
    assert "on the held-out samples" in page and all(f"higher: {node}" in page for node in kept)


@pytest.mark.slow
def test_spread_rounding_is_mended_without_giving_up_the_products():
    words = [HERE, graphs.residual(), "dims.batch=8", "precision=fp16"]
    budget = 0.6 * run(*words, *QUICK).validation.error
    result = run(*TUNE, *words, f"validate.tolerance={budget}")
    assert result.status == "verified" and result.validation.error <= budget
    assert result.conversion.kept and result.conversion.arithmetic["fp16"] > 0.9
    direct = run(f"config={result.folder}/winner.yaml", "output_dir=fresh")
    assert direct.status == "verified" and direct.conversion == result.conversion


@pytest.mark.slow
def test_a_metric_can_be_the_budget():
    np.savez("d.npz", x=noise(32, 32))
    words = [
        "validate.metric=cosine",
        "validate.metric_min=0.999",
        "tune.precisions=[int8]",
        "data=d.npz",
    ]
    result = run(*TUNE, HERE, graphs.dense(), *words)
    assert result.engine.precision == "int8" and result.validation.metric_value >= 0.999
    assert "cosine 0.999" in result.description.facts["winner"]


def test_a_mistake_does_not_let_a_slower_trial_win():
    words = [*TUNE, HERE, graphs.dense()]
    assert 'Did you mean "Tanh"' in refused(*words, "convert.fp32=Tahn")
    assert "real samples" in refused(*words, "tune.precisions=[int8,fp16]")
    assert "1 at most" in refused(*words, "validate.metric=top1", "validate.metric_min=99")
    Path("mine.py").write_text("def broken(outputs, reference):\n    raise ValueError('oops')")
    message = refused(*words, "precision=fp16", "validate.metric=mine.broken")
    assert "every trial failed" in message and "oops" in message


@pytest.mark.slow
def test_a_model_that_arrives_low_is_named_by_its_precision():
    low = run(graphs.dense(), "+dims.batch=4", "precision=fp16", "backend=onnxruntime").engine.path
    facts = run(*TUNE, HERE, f"model={shutil.copy(low, 'low.onnx')}").description.facts
    assert facts["winner"].startswith("fp16")


@pytest.mark.slow
def test_fails_with_the_closest_when_nothing_meets_the_budget():
    message = refused(*TUNE, HERE, "tune.precisions=[fp16]", "validate.tolerance=1e-12")
    assert "no engine meets the budget" in message and "an error of" in message
    assert "tune.max_size" in refused(*TUNE, HERE, "tune.precisions=[fp32]", "tune.max_size=1KB")


@pytest.mark.gpu
def test_a_size_limit_gives_up_the_one_shape_profiles():
    plain = run("precision=fp16", "~stages.batching")
    result = run(
        *TUNE,
        "dims.batch=[1,8,32]",
        "tune.precisions=[fp16]",
        f"tune.max_size={plain.engine.bytes + 999}",
    )
    assert len(open_engine(result.folder).profiles) == 1
    assert result.engine.bytes <= plain.engine.bytes + 999


def test_blame_finds_the_worst_of_many_in_few_measurements():
    errors = dict.fromkeys(map(str, range(1000)), 1e-4) | {"137": 0.5, "802": 0.2}
    asked = []

    def measure(groups):
        asked.extend(groups)
        return [sum(errors[node] ** 2 for node in group) ** 0.5 for group in groups]

    blamed = blame(list(errors), measure, 44)
    assert len(asked) == 44 and blamed == pytest.approx(errors)


@pytest.mark.slow
def test_a_precision_that_is_asked_for_is_the_one_tuned():
    assert run(*TUNE, HERE, graphs.dense(), "precision=fp16").engine.precision == "fp16"


@pytest.mark.slow
def test_a_trial_that_fails_on_the_held_out_samples_has_that_verdict_everywhere(server):
    x = noise(32, 32)
    x[6] *= 40  # held out, and far past what int8 was calibrated on
    np.savez("d.npz", x=x)
    words = [*TUNE, HERE, graphs.dense(), "data=d.npz", "validate.tolerance=0.1"]
    there = ["tracking.enabled=true", f"tracking.uri={server}"]
    with pytest.raises(trtflow.RunFailed) as caught:
        run(*words, *there, "tune.precisions=[int8]")
    folder = caught.value.result.folder
    trials = [each for each in lookup.results_in(folder).values() if each.is_trial]
    assert trials and {each.error.stage for each in trials} == {"holdout"}
    for trial in trials:
        assert trial.status == open_engine(trial.engine.path).manifest.status == "failed"
        recorded = MlflowClient(server).get_run(trial.mlflow.run_id)
        assert recorded.data.tags["trtflow.status"] == "failed"
        assert recorded.data.metrics["validation.error"] == trial.validation.error > 0.1
    page = (folder / "report.html").read_text()
    assert "failed at tune" in page and 'class="badge verified"' not in page
    for reference in (folder, caught.value.result.mlflow.run_id):
        facts = run("pipeline=report", there[1], f"run={reference}").description.facts
        assert facts["best"] == "none"


@pytest.mark.slow
def test_the_page_and_the_report_follow_the_whole_run():
    words = [*TUNE, HERE, graphs.dense(), "tune.precisions=[fp32]"]
    folder = run(*words).folder
    assert run("pipeline=report", f"run={folder}").description.facts["best"].startswith("tune")
    Path("mine.py").write_text("""
from trtflow.artifacts import Context
def ship(context: Context) -> None:
    assert context.data_part == "search"
""")
    with pytest.raises(trtflow.RunFailed) as caught:
        run(*words, "+stages.ship._target_=mine.ship")
    page = (caught.value.result.folder / "report.html").read_text()
    assert "failed at ship" in page and 'id="best"' not in page


def test_the_terminal_shows_five_of_the_nodes_kept_higher(capsys):
    facts = {f"kept higher: node{i}": "alone it gave an error" for i in range(200)}
    summarize(trtflow.Result(Path.cwd(), "unverified", description=Description(facts)))
    shown = capsys.readouterr().out
    assert shown.count("kept higher") == 5 and "195 more are in result.json" in shown


@pytest.mark.slow
def test_rewrites_are_tried_by_measurement_and_the_winner_records_its_own():
    model = graphs.write(
        "(float[batch,3,16,16] x) => (float[batch,8,4,4] y) {"
        " c = Conv<strides=[4,4]>(x, a)\n h = Conv(c, b)\n r = Relu(h)\n y = Conv(r, d) }",
        a=noise(8, 3, 4, 4, scale=0.1),
        b=noise(43, 8, 1, 1, scale=0.3),
        d=noise(8, 43, 1, 1, scale=0.1),
    )
    words = [*TUNE, HERE, model, "dims.batch=2", "tune.precisions=[fp32]"]
    result = run(*words)
    tried = {
        frozenset(trial.optimization.rewrites if trial.optimization else ())
        for trial in lookup.results_in(result.folder).values()
    }
    assert tried >= {frozenset(), frozenset({"patches"}), frozenset({"patches", "channels"})}
    direct = run(f"config={result.folder}/winner.yaml", "output_dir=fresh")
    chosen = direct.config["stages"]["optimize"]["rewrites"]
    assert chosen == list(result.optimization.rewrites if result.optimization else ())
    assert direct.optimization == result.optimization

    page = (result.folder / "report.html").read_text()
    for name, text in result.description.facts.items():
        if name.startswith("trial: "):  # the page shows the times that decided
            scores = map(float, re.findall(r'data-value="([\d.]+)"', page))
            assert pytest.approx(float(text.split()[0]), rel=1e-3) in scores
    assert "the next best" in result.description.facts["lead"]

    facts = run(*words, "optimize.rewrites=[channels]").description.facts
    assert [name for name in facts if name.startswith("trial")] == ["trial: fp32"]


@pytest.mark.gpu
def test_only_the_winner_is_built_with_the_range():
    result = run(*TUNE, graphs.dense(), "tune.precisions=[fp16,fp32]")
    trials = [each for each in lookup.results_in(result.folder).values() if each.is_trial]
    assert all(profile.is_one_shape for trial in trials for profile in trial.profiles)
    assert result.status == "verified" and not result.profiles[0].is_one_shape
    assert {case.profile for case in result.validation.cases} == {0, 1, 2, 3}
