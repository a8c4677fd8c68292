import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from google.protobuf import text_format

import graphs
import trtflow
from conftest import refused, run
from trtflow.artifacts import Library
from trtflow.export import triton
from trtflow.records.manifest import open_engine

schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
RANGE = "+dims.batch=[1,4,8]"


def parsed(text):
    return text_format.Parse(text, schema.ModelConfig())


def test_versions_are_added_and_another_config_is_never_overwritten():
    export = ["pipeline=export", "export.dir=repo", "export.name=dense"]
    for seed in (1, 2):
        run(*export, f"engine={run(graphs.dense(seed=seed), RANGE, 'backend=onnxruntime').folder}")
    config = parsed(Path("repo/dense/config.pbtxt").read_text())
    assert (config.name, config.backend, config.max_batch_size) == ("dense", "onnxruntime", 8)
    assert (list(config.input[0].dims), config.output[0].data_type) == ([32], schema.TYPE_FP32)
    assert open_engine(Path("repo/dense/1")).sha256 != open_engine(Path("repo/dense/2")).sha256
    assert "another config" in refused(*export, f"engine={run('backend=onnxruntime').folder}")


def test_only_engines_verified_well_enough_are_exported():
    assert "unverified" in refused("pipeline=export", f"engine={run('pipeline=build').folder}")
    on_noise = run("backend=onnxruntime", "precision=fp16")
    assert "random samples" in refused("pipeline=export", f"engine={on_noise.folder}")


def test_each_library_gets_a_backend_that_reads_it_and_names_stay_text():
    manifest = open_engine(run("pipeline=build", graphs.dense(), RANGE).folder).manifest
    name = 'é" } backend: "x\\'
    manifest = replace(manifest, inputs=(replace(manifest.inputs[0], name=name),))
    rtx = parsed(triton.config(replace(manifest, library=Library("rtx", "1.6")), "m"))
    assert (rtx.backend, rtx.input[0].name, list(rtx.input[0].dims)) == ("python", name, [32])
    standard = parsed(triton.config(replace(manifest, library=Library("standard", "11.0")), "m"))
    assert (standard.backend, standard.max_batch_size) == ("tensorrt", 8)
    assert standard.instance_group[0].profile == ["0"] and standard.HasField("dynamic_batching")


def test_a_quantized_engine_for_the_cpu_keeps_its_session_options():
    manifest = open_engine(run("pipeline=build", "backend=onnxruntime").folder).manifest
    found = [triton.backend_for(replace(manifest, precision=p)) for p in ("fp16", "int8", "fp8")]
    assert found == ["onnxruntime", "python", "python"]


def test_triton_joins_requests_only_if_rows_are_independent():
    export = ["pipeline=export", "export.dir=repo"]
    mixing = run(graphs.centred(), RANGE, "backend=onnxruntime").folder
    run(*export, f"engine={mixing}")
    before = Path("repo/model/config.pbtxt").read_text()
    assert not parsed(before).HasField("dynamic_batching")
    independent = run(graphs.centred(axis=1), RANGE, "backend=onnxruntime").folder
    run(*export, f"engine={independent}")
    assert Path("repo/model/config.pbtxt").read_text() == before
    run(*export, f"engine={independent}", "export.name=joined")
    assert "another config" in refused(*export, f"engine={mixing}", "export.name=joined")


def test_the_python_backend_takes_requests_of_any_length_together():
    built = run("pipeline=build", graphs.embedding(), RANGE, "+dims.length=[1,4,8]")
    manifest = replace(open_engine(built.folder).manifest, library=Library("rtx", "1.6"))
    config = parsed(triton.config(manifest, "m"))
    unnamed = tuple(replace(each, dims=(None,) * 3) for each in manifest.outputs)
    assert parsed(triton.config(replace(manifest, outputs=unnamed), "m")) == config
    assert config.HasField("dynamic_batching") and config.input[0].allow_ragged_batch


def test_triton_is_told_of_plugins_dla_and_a_version_compatible_plan():
    engine = open_engine(run("pipeline=build", graphs.dense(), "+dims.batch=2").folder)
    build = {"version_compatible": True, "dla_core": 1, "plugins": ["libmine.so"]}
    manifest = replace(engine.manifest, library=Library("standard", "10.3"), build=build)
    engine, plugin = replace(engine, manifest=manifest), Path("libmine.so")
    with pytest.raises(trtflow.TrtflowError, match=r"libmine\.so(.|\n)*tensorrt\.plugins"):
        triton.export(engine, Path("repo"), "m")
    plugin.write_text("code")
    serve = shlex.split(triton.export(engine, Path("repo"), "m", [plugin])["serve"])
    assert "--backend-config=tensorrt,version-compatible=true" in serve
    assert Path(serve[-1].removeprefix("--backend-config=tensorrt,plugins=")).read_text() == "code"
    (group,) = parsed(Path("repo/m/config.pbtxt").read_text()).instance_group
    assert [(each.kind, each.device_id) for each in group.secondary_devices] == [(0, 1)]
    state = replace(manifest, outputs=(*manifest.outputs, *manifest.inputs))
    assert triton.backend_for(state) == "python"
