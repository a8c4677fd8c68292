"""Scores over a labelled set, tolerances by output, detectors, and comparing two engines."""

from pathlib import Path

import numpy as np
import pytest
from test_gate import advice, gate, passes
from test_wrong_engines import SWAP

import graphs
import trtflow
from conftest import QUICK, refused, run
from graphs import noise
from trtflow.measure.accuracy import accuracy, answers, most_accurate
from trtflow.precision import tables
from trtflow.tracking import fields

CPU = ["backend=onnxruntime", "+dims.batch=[1,8,32]"]
BOUND = ["validate.score=accuracy", "validate.max_drop=0.005"]
SIGNS = "(float[batch,2] x) => (float[batch,2] y) { y = Add(x, b) }"


def swapped(text, **weights):
    """Overrides that build this graph in the model's place."""
    graphs.write(text, "wrong.onnx", **weights)
    Path("swapping.py").write_text(SWAP)
    return ["+stages.swap._target_=swapping.swap", "swap.before=build"]


def labelled(count, close=0):
    """The model gets nine in ten right. A bias of 0.01 flips `close` of those."""
    margins = np.where(np.arange(count) < close, 0.005, 1.0) * (-1) ** (
        np.arange(count) % 2 * (np.arange(count) >= close)
    )
    x = np.stack([margins, np.zeros(count)], 1).astype(np.float32) + noise(count, 1)
    labels = x.argmax(1)
    labels[-count // 10 :] ^= 1
    np.savez("d.npz", x=x, labels=labels, group=np.arange(count) // 10)
    return [graphs.write(SIGNS, b=np.float32([0, 0])), *CPU, "data=d.npz"]


def biased():
    return swapped(SIGNS, b=np.float32([0, 0.01]))


def test_accuracy_counts_each_sample_once_and_bounds_its_drop():
    words = [*labelled(1000, close=20), *biased(), "validate.score=accuracy"]
    result = run(*words, "validate.max_drop=0.05")
    (score,) = result.validation.scores
    assert (score.samples, score.reference, score.value, score.drop) == (1000, 0.9, 0.88, 0.02)
    assert score.interval == pytest.approx(
        (0.0113, 0.0287), abs=0.002
    )  # 1.96 √(0.02 · 0.98 / 1000)
    assert result.status == "verified" and "too few" not in str(result.warnings)
    assert fields.metrics(result)["score.accuracy.drop"] == 0.02
    assert "too few to tell" in run(*words, "validate.max_drop=0.02").warnings[-1]
    said = refused(*words, "validate.max_drop=0.005")
    assert "accuracy is 0.88 where the model has 0.9: a drop of 0.02, over 0.005" in said
    assert "too few" not in said
    assert "over 0.001, on" in refused(*words, "validate.max_drop=0.05", "validate.tolerance=0.001")
    again = run("pipeline=verify", f"engine={result.folder}", "~stages.benchmark")
    assert again.validation.scores == result.validation.scores


def test_a_small_set_on_which_nothing_changed_is_still_too_small():
    result = run(*labelled(20), "validate.score=accuracy", "validate.max_drop=0.005")
    assert result.status == "verified" and "20 samples are too few" in result.warnings[-1]


SCORES = """
import numpy as np
def worst_group(outputs, samples):
    assert len(samples["x"]) == len(outputs["y"])
    hits = outputs["y"].argmax(1) == samples["labels"]
    return np.mean([hits[samples["group"] == group].all() for group in set(samples["group"])])
def error_rate(outputs, samples):
    return np.mean(outputs["y"].argmax(1) != samples["labels"])
def blind(outputs, samples):
    return 1.0
def typo(outputs, samples):
    return samples["label"]
"""


def test_a_users_scores_see_the_whole_set_with_its_columns():
    Path("mine.py").write_text(SCORES)
    words = [*labelled(100, close=3), *biased(), "validate.score=[accuracy,mine.worst_group]"]
    result = run(*words, "validate.max_drop=[0.5,0.2]")
    assert [each.drop for each in result.validation.scores] == [0.03, 0.1]
    assert not any("not used" in warning for warning in result.warnings)
    assert "mine.worst_group is 0.8" in refused(*words, "validate.max_drop=0.05")
    assert "validate.score=" in refused("pipeline=verify", f"engine={result.folder}")
    assert "mine.worst_group" in refused("pipeline=reproduce", f"run={result.folder}")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["validate.score=mine.error_rate"], "return its negative"),
        (["validate.score=mine.blind"], "checks nothing"),
        (["validate.score=mine.typo"], "only labels, group, x"),
        (["validate.score=acuracy"], "Give accuracy"),
        (["validate.max_drop=0.1"], "needs its score"),
        (["validate.score=accuracy", "validate.max_drop=[0.1,0.2]"], "2 values, for 1"),
        (["validate.score=accuracy", "data=null"], "labelled samples"),
        (["validate.score=accuracy", "data=bare.npz"], "profile: accuracy needs labels"),
        (["validate.score=accuracy", "data=short.npz"], "8 samples, and labels of [7]"),
        (
            ["validate.score=accuracy", "data=from_one.npz"],
            "profile: accuracy: row 1 of from_one.npz has the label 2",
        ),
        (["validate.score=accuracy", "data=signs.npz"], "has the label -1"),
    ],
)
def test_a_score_that_would_mislead_is_refused(words, said):
    Path("mine.py").write_text(SCORES)
    np.savez("bare.npz", x=noise(8, 2))
    np.savez("short.npz", x=noise(8, 2), labels=np.zeros(7))
    np.savez("from_one.npz", x=noise(8, 2), labels=[1, 2] * 4)
    np.savez("signs.npz", x=noise(8, 2), labels=[1, -1] * 4)
    assert said in refused(*labelled(40), *words)


@pytest.mark.parametrize(
    ("output", "labels", "right"),
    [
        ([[0.1, 0.9], [0.8, 0.2]], [[0, 1], [0, 1]], 0.5),
        ([[2.0], [-0.2], [0.3]], [1, 0, 0], 2 / 3),
        ([0.9, 0.2, 0.3], [1, 0, 0], 1),
        ([[[0.0, 1.0], [1.0, 0.0], [0.0, 1.0]]], [[1, 1, -100]], 0.5),
        ([3, 1], [3, 2], 0.5),
    ],
)
def test_accuracy_of_each_kind_of_classifier(output, labels, right):
    assert accuracy({"y": np.array(output)}, {"labels": np.array(labels)}) == right


TWO = "(float[batch,16] x) => (float[batch,16] logits, float[batch,16] boxes) { logits = Mul(x, a)\n boxes = Mul(x, b) }"


def test_each_output_can_have_its_own_tolerance():
    words = [graphs.write(TWO, a=1.0, b=1.0), *CPU, *swapped(TWO, a=1.002, b=1.03)]
    assert '"boxes" has an error of 0.03, over 0.005' in refused(*words)
    result = run(*words, "validate.tolerance=[boxes:0.05]")
    assert (result.validation.tolerance, result.validation.tolerances) == (0.005, {"boxes": 0.05})
    assert (
        run("pipeline=verify", f"engine={result.folder}", "~stages.benchmark").status == "verified"
    )
    assert '"logits"' in refused(*words, "validate.tolerance={boxes:0.05,logits:0.001}")
    assert '"logits"' in refused(*words, "validate.tolerance=[0.001,boxes:0.05]")
    assert 'Did you mean "boxes"' in refused(*words, "validate.tolerance=[box:0.05]")
    assert "not negative" in refused(*words, "validate.tolerance=[boxes:-1]")


def test_a_score_speaks_only_for_the_outputs_that_it_sees():
    x = noise(64, 16)
    np.savez("d.npz", x=x, labels=x.argmax(1))
    words = [graphs.write(TWO, a=1.0, b=1.0), *CPU, "data=d.npz", "validate.score=accuracy"]
    words.append("validate.max_drop=0.1")
    assert run(*words, *swapped(TWO, a=1.03, b=1.0)).status == "verified"
    assert '"boxes"' in refused(*words, *swapped(TWO, a=1.0, b=1.03))


DETECTOR = """(float[batch,6,4] x) => (float[batch,6,4] logits, float[batch,6,4] boxes) {
    scaled = Mul(x, sure)\n logits = Add(scaled, nothing)\n s = Sigmoid(x)\n boxes = Add(s, shift) }"""


def test_a_detector_is_judged_by_the_boxes_that_count():
    def weights(moved=(), invented=()):
        """Only the first two candidates are ever confident."""
        nothing, shift = np.zeros((6, 4), np.float32), np.zeros((6, 1), np.float32)
        nothing[2:, 3], shift[list(moved)] = 9, 0.2
        nothing[list(invented), 3] = -9
        return {
            "sure": np.float32([[4], [4], [1], [1], [1], [1]]),
            "nothing": nothing,
            "shift": shift,
        }

    np.savez("d.npz", x=noise(32, 6, 4))
    words = [graphs.write(DETECTOR, **weights()), *CPU, "data=d.npz"]
    assert '"boxes"' in refused(*words, *swapped(DETECTOR, **weights([4])))
    words.append("validate.detector=softmax")
    result = run(*words, *swapped(DETECTOR, **weights([4])))
    assert result.status == "verified" and result.validation.detector.scores == "logits"
    assert (
        run("pipeline=verify", f"engine={result.folder}", "~stages.benchmark").status == "verified"
    )
    assert '"boxes"' in refused(*words, *swapped(DETECTOR, **weights([1])))
    assert '"logits"' in refused(*words, *swapped(DETECTOR, **weights(invented=[4])))
    graphs.write(DETECTOR, **weights() | {"sure": np.float32(0)})  # it finds nothing
    assert run(*words).status == "unverified"


def with_outliers():
    x = noise(512, 64)
    x[0, 0] = 100  # among the samples that calibrate
    np.savez("d.npz", x=x)
    text = "(float[batch,64] x) => (float[batch,24] y) { y = MatMul(x, w) }"
    return [graphs.write(text, w=noise(64, 24)), *CPU, "data=d.npz", "precision=int8"]


def test_calibration_can_leave_out_the_rarest_values():
    words, peaks, errors = with_outliers(), {}, {}
    for method in ("max", "percentile", "entropy"):
        result = run(*words, "validate.tolerance=0.9", f"convert.calibration={method}")
        peaks[method] = tables.read(result.folder / tables.FILE)["x"]
        errors[method] = result.validation.error
    assert peaks["max"] == pytest.approx(100) and 3 < peaks["percentile"] < 5
    assert (
        peaks["entropy"] < 50 and max(errors["percentile"], errors["entropy"]) < errors["max"] / 2
    )


@pytest.mark.slow
def test_tuning_tries_other_calibrations_when_max_misses():
    result = run("pipeline=tune", *with_outliers(), "validate.tolerance=0.05", *QUICK)
    assert result.description.facts["winner"].startswith("int8, percentile calibration")
    assert result.recipe["stages"]["convert"]["calibration"] == "percentile"
    assert fields.run_params(result)["recipe.stages.convert.calibration"] == "percentile"


def rerankers(*signs, words=()):
    x, w = noise(48, 16), noise(16, 1)
    np.savez("d.npz", x=x, labels=(x @ w)[:, 0] > 0)
    text = "(float[batch,16] x) => (float[batch,1] y) { y = MatMul(x, w) }"
    return [
        run(
            graphs.write(text, f"{sign}.onnx", w=w * np.float32(sign)),
            *CPU,
            "data=d.npz",
            *QUICK,
            *words,
        )
        for sign in signs
    ]


@pytest.mark.slow
def test_two_engines_are_compared_on_the_same_samples():
    old, scaled, reverse = rerankers(1, 1.5, -1)
    words = [
        "pipeline=compare",
        f"baseline={old.folder}",
        "compare.score=accuracy",
        "compare.max_drop=0",
    ]
    found = run(*words, f"engine={scaled.folder}").difference
    assert found.samples == 48 and found.outputs[0].relative_l2 == pytest.approx(0.5)
    assert len(found.moved) == 5 and found.moved[0].sample.endswith("of d.npz")
    assert (found.scores[0].reference, found.scores[0].value) == (1, 1)
    assert [each.shapes["x"][0] for each in found.times if each.ms and each.baseline_ms] == [
        1,
        8,
        32,
    ]
    with pytest.raises(trtflow.RunFailed, match="accuracy is 0 where the baseline has 1") as caught:
        run(*words, f"engine={reverse.folder}")
    assert caught.value.result.difference.error == pytest.approx(2.005942)
    other = run(graphs.dense(), "backend=onnxruntime", "+dims.batch=64")
    assert "no shape in common" in refused(*words, f"engine={other.folder}", "data=d.npz")


@pytest.mark.slow
def test_the_gate_compares_the_answers_of_another_model():
    old, nearly, scaled, reverse = rerankers(1, 1.001, 1.5, -1)
    assert passes(gate(nearly, old))
    assert "its answers differ: by 2" in refused(*gate(reverse, old))
    assert passes(gate(scaled, old, *advice(refused(*gate(scaled, old)), "gate.max_difference")))
    assert passes(gate(scaled, old, "gate.score=accuracy"))
    assert "accuracy is 0" in refused(*gate(reverse, old, "gate.score=accuracy"))
    better = ["pipeline=compare", f"engine={old.folder}", f"baseline={reverse.folder}"]
    assert run(*better, "compare.score=accuracy", "compare.max_drop=0").difference.scores[0].holds


def test_the_gate_judges_by_the_scores_on_record():
    old, scaled, reverse = rerankers(1, 1.5, -1, words=["validate.score=accuracy"])
    for result in (old, scaled, reverse):
        result.engine.path.unlink()
    assert passes(gate(scaled, old))
    said = refused(*gate(reverse, old))
    assert "accuracy is 0, from 1" in said and passes(
        gate(reverse, old, *advice(said, "gate.max_drop"))
    )


def test_the_gate_compares_the_outputs_that_a_score_does_not_see():
    x = noise(64, 16)
    np.savez("d.npz", x=x, labels=x.argmax(1))
    words = [*CPU, *QUICK, "data=d.npz", "validate.score=accuracy"]
    old, sharper, no_boxes = (
        run(graphs.write(TWO, f"{a}{b}.onnx", a=a, b=b), *words)
        for a, b in ((1.0, 1.0), (2.0, 1.0), (1.0, -1.0))
    )
    for asked in ([], ["gate.score=accuracy"]):
        assert passes(gate(sharper, old, *asked))
        assert 'by 2.02 in "boxes"' in refused(*gate(no_boxes, old, *asked))


def test_a_score_that_the_model_itself_fails_judges_nothing():
    reverse, old = rerankers(-1, 1, words=["validate.score=accuracy"])
    assert any("judges nothing" in each for each in reverse.warnings)
    assert "its answers differ" in refused(*gate(old, reverse))
    assert "judges nothing" in refused("model=-1.onnx", *CPU, "data=d.npz", *BOUND)


def test_accuracy_finds_the_output_that_holds_the_classes():
    x = noise(64, 16)
    np.savez("d.npz", x=x, label=x.argmin(1).astype(str))
    words = [graphs.write(TWO, a=1.0, b=-1.0), *CPU, "data=d.npz", *BOUND]
    (score,) = run(*words).validation.scores
    assert (score.reference, score.sees) == (1, ("boxes",))


@pytest.mark.parametrize(
    ("labelled_as", "said"),
    [
        (lambda right: np.where(right < 5, right, (right - 4) % 11 + 5), "in another order"),
        (lambda right: np.random.default_rng(0).permutation(right), "chance"),
    ],
)
def test_labels_that_are_not_the_models_can_not_excuse_an_error(labelled_as, said):
    x = noise(200, 16)
    np.savez("d.npz", x=x, labels=labelled_as(x.argmax(1)))
    words = [graphs.write(TWO, a=1.0, b=1.0), *CPU, "data=d.npz", *BOUND]
    assert said in refused(*words, *swapped(TWO, a=1.3, b=1.0))


def test_a_drop_that_may_be_meant_in_points_gets_a_warning():
    result = run(*labelled(100), "validate.score=accuracy", "validate.max_drop=0.5")
    assert "50 points" in str(result.warnings) and "max_drop=0.005" in str(result.warnings)


def test_several_labels_for_a_sample_are_refused():
    with pytest.raises(trtflow.TrtflowError, match="several classes"):
        accuracy({"y": noise(2, 3)}, {"labels": np.array([[1, 0, 1], [0, 1, 0]])})


def test_the_gate_sees_a_reversal_in_scores_that_are_far_from_zero():
    np.savez("d.npz", x=noise(48, 16))
    text = "(float[batch,16] x) => (float[batch,1] y) { h = MatMul(x, w)\n y = Add(h, b) }"
    old, reverse = (
        run(
            graphs.write(text, f"{by}.onnx", w=noise(16, 1, scale=by), b=1000.0),
            *CPU,
            "data=d.npz",
            *QUICK,
        )
        for by in (0.004, -0.004)
    )
    assert "its answers differ" in refused(*gate(reverse, old))


def test_a_search_that_misses_a_score_names_its_bound():
    words = [*labelled(100, close=20), *biased(), *BOUND, "tune.precisions=[fp32]", *QUICK]
    assert "Loosen validate.max_drop" in refused("pipeline=tune", *words)


@pytest.mark.slow
def test_a_search_goes_on_when_its_best_misses_the_held_out_samples():
    x = noise(512, 64)
    x[0, 0], x[6, 0] = 100, 100  # one calibrates, and the other is held out
    words = with_outliers()
    np.savez("d.npz", x=x)
    text = "(float[batch,64] x) => (float[batch,24] y) { h = MatMul(x, a)\n y = MatMul(h, w) }"
    graphs.write(text, a=noise(64, 64), w=noise(64, 24))
    result = run("pipeline=tune", *words, "validate.tolerance=0.15", *QUICK)
    assert "not on the held-out samples" in str(result.warnings)
    assert "higher" in result.description.facts["winner"]


def test_an_output_that_always_gives_the_commonest_class_is_not_the_classifier():
    labels = np.arange(200) < 6
    logits = np.where(np.arange(200) < 18, 1.0, -1.0)[:, None]
    outputs = {"amount": -np.ones((200, 1)), "logits": logits}
    assert most_accurate(outputs, {"labels": labels}) == "logits"


@pytest.mark.parametrize(
    ("classes", "share", "step"), [(1000, 0.04, 1), (5, 1.0, 10**12), (2, 0.7, 1)]
)
def test_right_labels_of_a_weak_model_or_with_large_ids_are_not_doubted(classes, share, step):
    random = np.random.default_rng(0)
    labels, guesses = random.integers(0, classes, (2, 2000))
    given = np.where(random.random(2000) < share, labels, guesses)
    output = np.eye(classes)[given] if step == 1 else given * step
    assert answers({"y": output}, {"labels": labels * step}).doubt is None


def test_a_users_score_gets_labels_of_digits_as_text():
    Path("mine.py").write_text(
        "def f(outputs, samples):\n    return ((outputs['y'].argmax(1) == 1) == (samples['labels'] == '01')).mean()"
    )
    words, x = labelled(20), noise(20, 2)
    np.savez("d.npz", x=x, labels=np.where(x.argmax(1), "01", "1"))
    assert run(*words, "validate.score=mine.f").validation.scores[0].reference == 1


@pytest.mark.parametrize("answered", [0.0, 0.1])
def test_labels_that_an_imbalanced_set_gets_right_by_chance_are_doubted(answered):
    labels, given = np.random.default_rng(0).random((2, 2000)) < [[0.1], [answered]]
    assert "chance" in answers({"y": np.eye(2)[given * 1]}, {"labels": labels}).doubt


def test_a_large_class_that_is_often_taken_for_a_right_one_is_no_other_order():
    labels = np.repeat([0, 0, 1, 2], [320, 400, 140, 140])
    given = np.repeat([0, 1, 1, 2], [320, 400, 140, 140])
    assert answers({"y": np.eye(3)[given]}, {"labels": labels}).doubt is None


def test_arrays_whose_order_would_hide_a_class_from_the_score_are_refused():
    words, labels = labelled(200), np.arange(200) % 4 == 0
    np.savez("d.npz", x=np.eye(2, dtype="f")[labels * 1] + noise(200, 1), labels=labels * 1)
    assert run(*words, *BOUND).status == "verified"
    assert "Shuffle" in refused(*words, *BOUND, "precision=int8")


def test_a_search_in_which_no_trial_is_checked_gives_the_whole_cause():
    words, x = labelled(100), noise(100, 2)
    np.savez("d.npz", x=x, labels=x.argmin(1))
    said = refused("pipeline=tune", *words, *BOUND, "tune.precisions=[fp32]", *QUICK)
    assert "preprocess.classes" in said and "Loosen" not in said


def test_a_good_detector_of_a_rare_class_is_not_doubted():
    labels, given = np.arange(2000) < 10, (np.arange(2000) > 0) & (np.arange(2000) < 210)
    assert answers({"y": np.eye(2)[given * 1]}, {"labels": labels}).doubt is None


def test_the_gate_holds_an_output_to_its_own_tolerance():
    words = [*CPU, *QUICK, "validate.tolerance=[0.1,boxes:0.001]"]
    old, new = (run(graphs.write(TWO, f"{b}.onnx", a=1.0, b=b), *words) for b in (1.0, 1.05))
    assert 'in "boxes"' in refused(*gate(new, old))


@pytest.mark.slow
def test_the_gate_has_a_bound_for_each_score():
    Path("mine.py").write_text(
        "def percent(outputs, samples):\n"
        "    return 100 * (outputs['y'].argmax(1) == samples['labels']).mean()"
    )
    words = [*labelled(100, close=4), *QUICK, "validate.score=[accuracy,mine.percent]"]
    old = run(*words, "validate.max_drop=[0.05,0.5]")
    graphs.write(SIGNS, b=np.float32([0, 0.01]))
    new = run(*words)
    for asked in ([], ["gate.score=[accuracy,mine.percent]"]):
        said = refused(*gate(new, old, *asked))
        assert advice(said, "gate.max_drop") == ["gate.max_drop=[0.05,4.1]"]
        assert passes(gate(new, old, *asked, *advice(said, "gate.max_drop")))
    assert "too few to tell" in str(run(*gate(new, old, *asked, "gate.max_drop=5")).warnings)
    compared = ["pipeline=compare", f"engine={new.folder}", f"baseline={old.folder}"]
    result = run(*compared, "compare.score=accuracy", "compare.max_drop=0.05")
    assert "too few to tell" in str(result.warnings)


def test_two_detectors_are_compared_by_the_boxes_that_count():
    np.savez("d.npz", x=noise(32, 6, 4))
    nothing, junk = np.zeros((6, 4), np.float32), np.float32([[0], [0], [0], [0], [1], [1]])
    nothing[2:, 3] = 9
    weights = {"sure": np.float32([[4], [4], [1], [1], [1], [1]]), "nothing": nothing}
    words = [*CPU, *QUICK, "data=d.npz", "validate.detector=softmax"]
    old, new = (
        run(graphs.write(DETECTOR, f"{by}.onnx", shift=junk * by, **weights), *words)
        for by in (0, 1)
    )
    assert passes(gate(new, old))


def test_a_score_is_taken_from_the_computation_that_has_the_error():
    """ONNX Runtime keeps fp32 between fp16 nodes, so validation also runs the graph with rounding."""
    words = labelled(200, close=40)
    text = SIGNS.replace("y = Add(x, b)", "u = Add(x, b)\n r = Relu(u)\n y = Sub(r, b)")
    graphs.write(text, b=np.float32([100, 100]))
    data = dict(np.load("d.npz"))
    np.savez("d.npz", x=data["x"][:, ::-1], labels=1 - data["labels"])  # a tie goes to class 0
    assert "accuracy is" in refused(*words, *BOUND, "precision=fp16", "convert.fp16=['*']")


def test_an_output_without_a_budget_is_named_before_the_build():
    np.savez("d.npz", x=noise(8, 16))
    words = [graphs.write(TWO, a=1.0, b=1.0), *CPU, "data=d.npz", "precision=int8"]
    with pytest.raises(trtflow.RunFailed, match='no default budget, and "logits"') as caught:
        run(*words, "validate.tolerance=[boxes:0.2]")
    assert caught.value.result.engine is None
