import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import graphs
from conftest import QUICK, refused, run
from graphs import noise

CPU = ["backend=onnxruntime", *QUICK]
ANY_SPEED = "gate.slowdown=1000"


def gate(new, old, *words):
    return ["pipeline=gate", f"run={new.folder}", f"baseline={old.folder}", ANY_SPEED, *words]


def passes(words):
    return run(*words).description.facts["gate"] == "passed"


def advice(message, start):
    return shlex.split(re.search(rf"'?{start}.*", message)[0])


def test_timings():
    base = run(*CPU)
    steady = json.loads((base.folder / "result.json").read_text())
    # A busy machine can give an interval so wide that nothing is slower beyond it.
    steady["benchmark"]["points"][-1]["latency_ms"] |= {
        "median": 1,
        "ci_low": 0.999,
        "ci_high": 1.001,
    }
    (base.folder / "result.json").write_text(json.dumps(steady))

    def changed(device=None, slowdown=1.0):
        shutil.copytree(base.folder, "new", dirs_exist_ok=True)
        record = json.loads(Path("new/result.json").read_text())
        record["benchmark"]["device"] = device or record["benchmark"]["device"]
        timing = record["benchmark"]["points"][-1]["latency_ms"]
        timing.update({key: timing[key] * slowdown for key in ("median", "ci_low", "ci_high")})
        Path("new/result.json").write_text(json.dumps(record))
        return ["pipeline=gate", "run=new", f"baseline={base.folder}"]

    assert passes(changed(slowdown=1.01))
    assert "slower at image:32x3x32x32" in refused(*changed(slowdown=9))
    assert "not compared" in refused(*changed("another GPU", 9))
    waived = run(*changed("another GPU", 9), "gate.require_timing=false")
    assert "not compared" in waived.warnings[-1]
    other = run(*CPU, graphs.dense(), "+dims.batch=2")
    assert "different models" in refused(*gate(other, base))


def test_a_lower_precision_can_pass_an_exact_baseline():
    base, coarse = run(*CPU), run(*CPU, "precision=fp16")
    message = refused(*gate(coarse, base))
    assert base.validation.error == 0 and "less accurate" in message
    assert passes(gate(coarse, base, *advice(message, "gate.error_floor")))


@pytest.mark.slow
def test_the_range_must_hold_the_baselines_and_be_timed_at_its_shapes():
    words = [*CPU, graphs.pair()]
    base = run(*words, "+dims.batch=[1,4,8]")
    assert "narrower range" in refused(*gate(run(*words, "+dims.batch=[2,3,5]"), base))
    holed = run(*words, "profiles=[{dims:{batch:[1,4,4]}},{dims:{batch:[6,8,8]}}]")
    assert "narrower range" in refused(*gate(holed, base))
    whole = run(*words, "profiles=[{dims:{batch:[1,4,4]}},{dims:{batch:[5,8,8]}}]")
    assert passes(gate(whole, base))
    wider = [*words, "+dims.batch=[1,4,16]"]
    message = refused(*gate(run(*wider), base))
    assert "not timed at p:8x6,q:8x6" in message
    assert passes(gate(run(*wider, *advice(message, "benchmark.shapes")), base))


@pytest.mark.parametrize(("bound", "sign"), [("metric_min=0.5", 1), ("metric_max=-0.5", -1)])
def test_a_metric_that_got_worse_fails(bound, sign):
    Path("mine.py").write_text("""
import pathlib, numpy
def score(outputs, reference):
    return float(pathlib.Path("score").read_text()) * numpy.allclose(outputs["y"], reference["y"], atol=0.01)
""")
    words = [*CPU, graphs.dense(), "+dims.batch=2"]

    def scoring(value):
        Path("score").write_text(str(sign * value))
        return run(*words, "validate.metric=mine.score", f"validate.{bound}")

    base, worse = scoring(1.0), scoring(0.79)
    message = refused(*gate(worse, base))
    assert "0.79, from" in message and passes(gate(base, worse))
    assert passes(gate(worse, base, *advice(message, "gate.metric_drop")))
    assert "only the baseline has the metric" in refused(*gate(run(*words), base))


def test_errors_on_different_samples_are_not_compared():
    words = [*CPU, graphs.dense(), "+dims.batch=2"]
    np.savez("d.npz", x=noise(8, 32))
    base, blind = run(*words, "data=d.npz"), run(*words)
    assert "different samples" in refused(*gate(blind, base))
    assert passes(gate(blind, base, "gate.require_same_check=false"))
