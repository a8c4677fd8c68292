"""parse, build, serialize and inspect."""

import json
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import onnx
import psutil
import pytest

import graphs
import trtflow
from conftest import QUICK, RIGHT, refused, run, statuses
from trtflow.backends.tensorrt import backend
from trtflow.flow.hooks import Hook
from trtflow.records.manifest import open_engine


def test_default_run_leaves_the_documented_files():
    result = run(*QUICK)
    record = json.loads((result.folder / "result.json").read_text())
    assert (record["format"], record["status"], record["error"], record["mlflow"]) == (
        1,
        RIGHT,
        None,
        None,
    )
    assert record["engine"]["path"] == "model.engine" and record["validation"]["data"] == "random"
    assert (record["benchmark"] is None) == (RIGHT == "unverified")
    manifest = open_engine(result.folder).manifest
    assert (manifest.sha256, manifest.status) == (record["engine"]["sha256"], RIGHT)
    assert (result.folder / ".hydra/config.yaml").exists()
    assert len({run("pipeline=inspect").folder for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda whole: whole[: len(whole) // 2], "not a whole ONNX model"),
        (lambda whole: b"", "not a whole ONNX model"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_broken_files(content, message):
    model = graphs.dense()
    Path("m.onnx").write_bytes(content(Path("m.onnx").read_bytes()))
    assert message in refused(model)


def test_external_weights_missing_cut_outside_or_linked():
    model = graphs.dense("in/m.onnx", external=True)
    Path("in/w.bin").rename("w.bin")
    assert '"w.bin"' in refused(model)
    Path("in/w.bin").symlink_to(Path("w.bin").absolute())
    assert "outside its folder" in refused(model)
    Path("in/m.onnx").rename("m.onnx")  # as a hub's cache has it: both are links into one folder
    Path("in/m.onnx").symlink_to(Path("m.onnx").absolute())
    assert run(model, "+dims.batch=2", "precision=fp16").status == RIGHT
    os.truncate("w.bin", 100)
    assert "w.bin" in refused(model, "+dims.batch=2")


def test_weights_listed_as_inputs_are_not_inputs():
    graphs.dense()
    model = onnx.load("m.onnx")
    model.graph.input.append(onnx.helper.make_tensor_value_info("a", 1, [32, 48]))
    onnx.save(model, "m.onnx")
    result = run("model=m.onnx", "+dims.batch=2", "precision=fp16")
    assert [tensor.name for tensor in result.network.inputs] == ["x"] and result.status == RIGHT


def test_every_unsupported_node_is_named_at_once():
    model = graphs.write("""(float[2,2] x, uint8[2,3] u) => (float d, int64[2,?] n, float[3,2] f, float[2,2] c) {
        d = Det(x)
        n = NonZero(x)
        t = Transpose(u)
        f = Cast<to=1>(t)
        c = lab.Mystery(x) }""")
    message = refused(model)
    assert all(f"to_{name} " in message for name in "dtc") and "tensorrt.plugins" in message
    assert "to_f" not in message and ("to_n " in message or "RTX" not in message)


def test_builder_settings_reach_the_manifest_or_are_refused_by_name():
    result = run(
        "pipeline=build", "build.tf32=false", "build.workspace=1GiB", "build.max_aux_streams=0"
    )
    manifest = open_engine(result.folder).manifest
    assert (manifest.build["tf32"], manifest.build["workspace"]) == (False, 2**30)
    assert "build.tf32" in refused("backend=onnxruntime", "build.tf32=true")
    if manifest.library.name == "rtx":
        targeted = run("pipeline=build", "build.target_gpus=[SM86,sm89]")
        assert open_engine(targeted.folder).manifest.target_gpus == ("sm86", "sm89")
        assert "sm89" in refused("build.target_gpus=sm88")
        assert "optimization_level" in refused("build.optimization_level=5")


@pytest.mark.parametrize(
    ("harm", "message"), [(signal.SIGABRT, "crashed"), (signal.SIGSTOP, "did not finish")]
)
@pytest.mark.slow
def test_a_builder_that_aborts_or_hangs_is_a_failed_stage(harm, message):
    def abort(process):
        process.send_signal(harm)
        with suppress(psutil.NoSuchProcess):
            process.resume()

    class Strike(Hook):
        def stage_started(self, name):
            if name == "build":  # the idle worker takes the call, and then the signal
                process = psutil.Process(backend.spare[0]._process.pid)
                process.suspend()
                if harm != signal.SIGSTOP:
                    threading.Timer(1, abort, [process]).start()

    with pytest.raises(trtflow.RunFailed) as caught:
        trtflow.run(["build.timeout=3", "tracking.enabled=false"], quiet=True, hooks=[Strike()])
    error = str(caught.value)
    assert not (caught.value.result.folder / "model.engine").exists()
    assert error.startswith("build:") and message in error and "builder.log" in error
    assert statuses(run())["build"] == "done"


def test_inspect_a_model_and_an_engine():
    described = run("pipeline=inspect", graphs.stretch()).description
    rows = [(t.index, t.name, t.dtype, t.shape, t.is_shape_tensor) for t in described.inputs]
    assert rows == [(0, "x", "float32", (1, 4), False), (1, "size", "int64", (2,), True)]
    engine = run("precision=fp16").engine
    facts = run("pipeline=inspect", f"engine={engine.path}").description.facts
    assert (facts["precision"], facts["sha256"], facts["status"]) == ("fp16", engine.sha256, RIGHT)


@pytest.mark.no_gpu
def test_without_a_gpu():
    assert "needs an NVIDIA GPU" in refused("require_gpu=true")
    assert "needs an NVIDIA GPU" in refused("pipeline=verify", f"engine={run().folder}")


@pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("tensorrt", marks=pytest.mark.gpu)]
)
def test_benchmark(backend):
    result = run(f"backend={backend}", "benchmark.layers=true", *QUICK)
    assert result.status == "verified" and [p.batch for p in result.benchmark.points] == [1, 8, 32]
    for point in result.benchmark.points:
        timing = point.gpu_ms or point.latency_ms
        assert 0 < timing.min <= timing.ci_low <= timing.median <= timing.ci_high <= timing.max
        assert timing.runs >= 10 and point.throughput > 0
    if backend == "tensorrt":
        assert point.cuda_graph and point.device_memory_bytes and point.copy_in_ms.median > 0
        assert {"conv1", "head"} <= {node for layer in point.layers for node in layer.nodes}


def test_hub_model_by_its_commit():
    if os.environ.get("TRTFLOW_TEST_HUB") != "1":
        pytest.skip("downloads 90 MB; set TRTFLOW_TEST_HUB=1")
    result = run("experiment=minilm", "dims.batch_size=[1,2,2]", "dims.sequence_length=[4,16,32]")
    assert result.status == RIGHT and result.conversion.arithmetic["fp16"] > 0.99
    assert len(result.model.uri.partition("@")[2].partition("/")[0]) == 40
