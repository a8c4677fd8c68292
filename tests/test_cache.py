import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphs
import trtflow
from conftest import cli, refused, run, statuses
from trtflow.flow.cache import Cache
from trtflow.flow.digest import digest
from trtflow.records.result import Result
from trtflow.system.errors import TransientError
from trtflow.system.worker import Worker


def blob(size):
    def make(folder):
        (folder / "blob").write_bytes(b"x" * size)
        return folder / "blob"

    return make


def test_second_run_rebuilds_nothing_and_each_change_rebuilds_its_part():
    base = [graphs.dense(), "+dims.batch=[1,2,4]", "precision=fp16"]
    run(*base)

    def redone(*words):
        return [name for name, status in statuses(run(*base, *words)).items() if status == "done"]

    assert redone() == ["serialize"]
    assert redone("validate.tolerance=0.02") == ["serialize", "validate"]
    assert redone("build.workspace=1GiB")[:2] == ["build", "serialize"]
    assert "convert" not in redone("+dims.batch=8")
    assert redone(graphs.dense("copy.onnx")) == ["serialize"]
    assert redone(graphs.dense(seed=1))[0] == "parse"


def test_external_weights_are_part_of_the_key():
    one, other = (graphs.dense(f"{seed}/m.onnx", seed, external=True) for seed in (1, 2))
    assert Path("1/m.onnx").read_bytes() == Path("2/m.onnx").read_bytes()
    for precision in ("fp32", "fp16"):
        engines = {
            run(model, "+dims.batch=2", f"precision={precision}").engine.sha256
            for model in (one, other)
        }
        assert len(engines) == 2


def test_failures_are_not_cached():
    Path("mine.py").write_text("""
import os
def flaky() -> None:
    assert not os.path.exists("outage"), "down for now"
""")
    words = ["pipeline=build", "+stages.flaky._target_=mine.flaky", "flaky.cache=true"]
    Path("outage").touch()
    assert "down for now" in refused(*words)
    Path("outage").unlink()
    assert [statuses(run(*words))["flaky"] for _ in range(2)] == ["done", "cached"]


def test_a_disabled_cache_leaves_nothing():
    result = run("cache.enabled=false", "output_dir=elsewhere")
    assert not Path("elsewhere/cache").exists() and not (result.folder / ".work").exists()


@pytest.mark.slow
def test_a_users_stage_is_reused_until_its_code_or_what_it_imports_changes():
    Path("mine.py").write_text("""
from trtflow.artifacts import Context, Network
def tally(network: Network, context: Context) -> None:
    import helper
    context.log_metric("factor", helper.FACTOR)
""")
    Path("p.yaml").write_text(
        "stages: {parse: {_target_: trtflow.stages.parse.parse}, tally: {_target_: mine.tally, cache: true}}"
    )
    seen = []
    for factor in (1, 1, 20):
        Path("helper.py").write_text(f"FACTOR = {factor}")
        assert cli("pipeline=p.yaml", "tracking.enabled=false").returncode == 0
        result = Result.read(
            max(Path("outputs").glob("2*/*"), key=lambda folder: folder.stat().st_mtime)
        )
        seen.append((statuses(result)["tally"], result.metrics["factor"]))
    assert seen == [("done", 1), ("cached", 1), ("done", 20)]


def test_code_edited_after_its_import_gets_another_key_than_the_edit_will():
    import importlib

    Path("stale.py").write_text("def f(): return 1")
    module = importlib.import_module("stale")
    Path("stale.py").write_text("def f(): return 22")
    before_reload = digest(module.f)
    assert digest(importlib.reload(module).f) != before_reload


@pytest.mark.parametrize("victim", ["blob", ".value", ".checksums"])
@pytest.mark.parametrize("harm", [lambda file: file.write_bytes(b"?"), Path.unlink])
def test_a_damaged_entry_is_made_again(work, victim, harm):
    with Cache(work, 1e9) as cache:
        cache.get_or_make("k", blob(9))
        harm(work / "entries" / "k" / victim)
        path, hit = cache.get_or_make("k", blob(9))
        assert (hit, path.read_bytes()) == (False, b"x" * 9)
        assert cache.get_or_make("k", blob(9))[1]


def test_pruning_keeps_the_recent_and_takes_nothing_from_a_reader(work):
    with Cache(work, 1e9) as reader:
        held = {key: reader.get_or_make(key, blob(10_000))[0] for key in "abc"}
        time.sleep(0.02)
        reader.get_or_make("a", blob(1))
        with Cache(work, 15_000):
            pass
        assert [entry.name for entry in (work / "entries").glob("*/")] == ["a"]
        assert all(path.stat().st_size == 10_000 for path in held.values())
    assert not list((work / "scratch").iterdir())


def test_racing_callers_make_it_once(work):
    def ask(_):
        with Cache(work, 1e9) as cache:
            return cache.get_or_make("k", lambda _: time.sleep(0.1))[1]

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(ask, range(6))) == [False] + [True] * 5


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(values, values)
def test_keys_are_equal_only_for_equal_values(one, other):
    assert (digest(one) == digest(other)) == (repr(one) == repr(other))
    assert digest([[one], other]) != digest([[one, other]])


def test_arrays_are_keyed_by_type_shape_and_content():
    zeros = np.zeros(4, np.float32)
    assert (
        len({digest(a) for a in (zeros, zeros.astype(np.int32), zeros.reshape(2, 2), zeros + 1)})
        == 4
    )
    square = graphs.noise(3, 3)
    assert digest(square) == digest(np.asfortranarray(square)) != digest(square.T)


@pytest.mark.parametrize("metric", ["function", "partial", "instance"])
def test_the_users_metric_is_asked_every_time(metric):
    Path("mine.py").write_text("""
import functools, pathlib, numpy
def function(outputs, reference, file="score"):
    return float(pathlib.Path(file).read_text()) * numpy.array_equal(outputs["y"], reference["y"])
partial = functools.partial(function, file="score")
class Scorer:
    __call__ = staticmethod(function)
instance = Scorer()
""")
    words = [graphs.dense(), "+dims.batch=2", "backend=onnxruntime"]
    words += [f"validate.metric=mine.{metric}", "validate.metric_min=0.5"]
    Path("score").write_text("1")
    assert run(*words).status == "verified"
    Path("score").write_text("0.1")
    assert "under 0.5" in refused(*words)


def test_a_model_that_is_replaced_in_mid_run_is_not_stored_under_the_old_hash():
    Path("mine.py").write_text(
        "import shutil\ndef export() -> None:\n    shutil.copyfile('new.onnx', 'm.onnx')"
    )
    graphs.dense("new.onnx", seed=1)
    words = ["pipeline=build", graphs.dense(), "+dims.batch=2", "backend=onnxruntime"]
    assert "changed while" in refused(*words, "+stages.e._target_=mine.export", "e.before=build")
    graphs.dense()
    assert run(*words).engine.sha256 == run(*words, "cache.enabled=false").engine.sha256


@pytest.mark.slow
def test_another_tensorrt_or_plugin_builds_again(work):
    def rebuilds(*words):
        done = cli("pipeline=build", "tracking.enabled=false", *words)
        assert done.returncode == 0, done.stderr
        return statuses(Result.read(max(Path("outputs").glob("2*/*"))))["build"] == "done"

    assert rebuilds() and not rebuilds()
    Path("tensorrt_rtx_other_libs-9.0.dist-info").mkdir()
    Path("tensorrt_rtx_other_libs-9.0.dist-info/METADATA").write_text(
        "Name: tensorrt_rtx_other_libs\nVersion: 9.0"
    )
    assert rebuilds()
    for value in (1, 2):
        Path("p.c").write_text(f"int version = {value};")
        subprocess.run(["cc", "-shared", "-o", "p.so", "p.c"], check=True)
        assert rebuilds("tensorrt.plugins=[p.so]")


CACHED_STAGES = """
import dataclasses, onnx
from trtflow.artifacts import Context, Network, Settings
def scale(network: Network, context: Context, *, by: float) -> Network:
    model = onnx.load(network.path)
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * by, weight.name))
    path = context.folder / "scaled.onnx"
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return dataclasses.replace(network, path=path)
def look(network: Network, settings: Settings, context: Context) -> Network:
    context.log_metric("peak", onnx.numpy_helper.to_array(onnx.load(network.path).graph.initializer[0]).max())
    return network
"""


def test_a_cached_stage_sees_external_weights_takes_settings_and_passes_its_network_on():
    Path("mine.py").write_text(CACHED_STAGES)
    words = ["pipeline=build", graphs.dense(), "+dims.batch=2", "backend=onnxruntime"]
    words += ["+stages.scale={_target_:mine.scale,after:parse}"]
    words += ["+stages.look={_target_:mine.look,after:scale,cache:true}"]
    first, again, other = (run(*words, f"scale.by={by}") for by in (1, 1, 2))
    assert statuses(again)["look"] == "cached" and again.engine.sha256 == first.engine.sha256
    assert other.metrics["peak"] == 2 * first.metrics["peak"]


def test_a_lack_of_memory_while_measuring_ranges_is_not_a_result(monkeypatch):
    import onnxruntime

    def full(*_, **__):
        raise MemoryError

    words = ["pipeline=build", graphs.layer_norm(300), "+dims.batch=2", "precision=fp16"]
    with monkeypatch.context() as patch, pytest.raises(trtflow.RunFailed) as caught:
        patch.setattr(onnxruntime.InferenceSession, "run", full)
        run(*words)
    assert caught.value.result.error.transient
    assert run(*words).conversion.kept


def test_a_worker_tells_a_shortage_from_a_fault_of_the_work():
    with Worker() as worker:
        with pytest.raises(TransientError):
            worker.call("builtins.bytearray", 2**50)
        with pytest.raises(trtflow.TrtflowError) as caught:
            worker.call("builtins.int", "x")
    assert not isinstance(caught.value, TransientError)


def test_a_cached_stage_follows_a_file_that_it_takes_as_text():
    Path("mine.py").write_text("""
from trtflow.artifacts import Context
def read(context: Context, *, source: str) -> None:
    context.log_metric("limit", float(open(source).read()))
""")
    words = ["+stages.a._target_=mine.read", "a.source=limit.txt", "a.cache=true", "pipeline=build"]
    for limit in (1, 2):
        Path("limit.txt").write_text(str(limit))
        assert run(*words).metrics == {"limit": limit}


def test_a_cached_stage_sees_a_file_named_inside_a_group_of_settings():
    Path("grouped.py").write_text("""
from dataclasses import dataclass
from pathlib import Path
from trtflow.artifacts import Context
@dataclass
class Table:
    path: str
def count(context: Context, *, table: Table) -> None:
    context.log_metric("size", len(Path(table.path).read_text()))
""")
    words = ["+stages.count._target_=grouped.count", "+stages.count.cache=true"]
    words += ["+stages.count.table.path=t.txt", "pipeline=inspect"]
    for text in ("a", "abc"):
        Path("t.txt").write_text(text)
        assert run(*words).metrics["size"] == len(text)


TOUCHING = """
import os, shutil, time
def touch(*, how: str) -> None:
    time.sleep(0.02)  # a tick of the clock
    if how == "and back":
        shutil.copy2("m.onnx", "kept.onnx")
        shutil.copy2("new.onnx", "m.onnx")
        shutil.copy2("kept.onnx", "m.onnx")
    elif how == "link":
        os.link("m.onnx", "other.onnx")
    else:
        os.chmod("m.onnx", 0o400)
"""


@pytest.mark.parametrize("how", ["and back", "link", "chmod"])
def test_a_model_that_is_replaced_and_put_back_has_changed(how):
    Path("mine.py").write_text(TOUCHING)
    graphs.dense("new.onnx", seed=1)
    words = ["pipeline=build", graphs.dense(), "+dims.batch=2", "backend=onnxruntime"]
    words += ["+stages.e._target_=mine.touch", "e.before=build", f"e.how={how}"]
    if how == "and back":
        assert "changed while" in refused(*words)
    else:
        assert run(*words).engine
