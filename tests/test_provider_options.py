"""Each option's effect. Those for decryption are in test_encryption.py."""

import json
from pathlib import Path

import numpy as np
import pytest

import graphs
import trtflow
from conftest import HAS_GPU, refused, run, statuses
from graphs import noise
from trtflow.artifacts import Library
from trtflow.backends.options import BuildOptions
from trtflow.backends.tensorrt import library
from trtflow.precision import tables
from trtflow.records.manifest import open_engine


def ort(**options):
    return [f"+ort.{name}={value}" for name, value in options.items()]


def test_from_a_json_file_as_windows_saves_it():
    options = {
        "trt_fp16_enable": "True",
        "trt_max_workspace_size": "1073741824",
        "trt_dla_enable": False,
    }
    options |= {
        f"trt_profile_{c}_shapes": f"x:{a}x32,x:{b}x32"
        for c, a, b in (("min", 1, 5), ("opt", 2, 6), ("max", 4, 9))
    }
    Path("o.json").write_bytes(
        json.dumps(options, indent="\t").replace("\n", "\r\n").encode("utf-8-sig")
    )
    manifest = open_engine(
        run(graphs.dense(), "ort_file=o.json", "build.workspace=1GiB").folder
    ).manifest
    assert (manifest.precision, manifest.build["workspace"]) == ("fp16", 2**30)
    assert [str(profile) for profile in manifest.profiles] == ["x 1x32 to 4x32", "x 5x32 to 9x32"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (ort(trt_fp16_enabled=1), 'Did you mean "trt_fp16_enable"'),
        (ort(trt_fp16_enable="maybe"), "bool"),
        ([*ort(trt_fp16_enable=1), "precision=fp32"], "contradicts"),
        ([*ort(trt_fp16_enable=0), "precision=fp16"], "contradicts"),
        ([*ort(device_id=1), "device=0"], "contradicts"),
        ([*ort(trt_force_sequential_engine_build=1), "jobs=4"], "contradicts"),
        (ort(trt_dla_core=1), "trt_dla_enable"),
        (ort(trt_engine_decryption_enable=1), "lib_path"),
        (ort(has_user_compute_stream=1, user_compute_stream=12), "trtflow.load"),
    ],
)
def test_refusals(words, message):
    assert message in refused(*words)


def test_int8_with_each_kind_of_table():
    Path("c").mkdir()
    Path("c/native").write_text(tables.write({"x": 5.0, "t": 1.0}))
    Path("c/plain").write_text("x 5.0\nt 1.0\n")
    words = [
        graphs.dense(),
        "validate.tolerance=0.2",
        *ort(trt_int8_enable=1, trt_engine_cache_path="c", trt_profile_opt_shapes="x:2x32"),
    ]
    native = run(
        *words,
        *ort(trt_int8_calibration_table_name="native", trt_int8_use_native_calibration_table=1),
    )
    assert native.conversion.arithmetic.keys() == {"int8", "fp32"}
    plain = run(*words, *ort(trt_int8_calibration_table_name="plain", trt_fp16_enable=1))
    assert plain.conversion.arithmetic.keys() == {"int8", "fp16"}
    assert "native format" in refused(
        *words,
        *ort(trt_int8_calibration_table_name="plain", trt_int8_use_native_calibration_table=1),
    )


def test_engine_cache():
    words = ort(trt_engine_cache_path="mine")
    assert [
        statuses(run(*words, *ort(trt_engine_cache_enable=on)))["build"] for on in (1, 1, 0)
    ] == ["done", "cached", "done"]
    assert Path("mine/entries").exists() and not Path("outputs/cache").exists()


def test_partitioning():
    words = [graphs.with_determinant(), "+dims.batch=2"]
    result = run(
        *words, *ort(trt_min_subgraph_size=3, trt_dump_subgraphs=1, trt_max_partition_iterations=5)
    )
    assert len(result.partition) == 2 and len(list(result.folder.glob("subgraphs/*.onnx"))) == 1
    assert result.config["partition"]["max_iterations"] == 5


def test_sequential_builds():
    words = [
        "pipeline=build",
        "tracking.enabled=false",
        "seed=0,1,2",
        *ort(trt_force_sequential_engine_build=1),
    ]
    first, second, third = trtflow.sweep(words, quiet=True)
    assert (
        first.started + first.seconds
        <= second.started + 1e-3
        <= third.started - second.seconds + 2e-3
    )


def test_device_and_dla():
    if HAS_GPU:
        assert "no GPU 77" in refused(*ort(device_id=77))
    else:
        assert run("pipeline=build", *ort(device_id=77)).config["device"] == 77
    assert "build.dla_core" in refused(*ort(trt_dla_enable=1, trt_dla_core=7, trt_fp16_enable=1))


@pytest.mark.gpu
def test_the_callers_stream():
    torch = pytest.importorskip("torch")
    stream, path = torch.cuda.Stream(), run(graphs.dense(), "+dims.batch=2").engine.path
    with trtflow.load(
        path,
        ort={
            "has_user_compute_stream": "1",
            "user_compute_stream": str(stream.cuda_stream),
            "device_id": 0,
        },
    ) as engine:
        first = engine(noise(2, 32))["y"]
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
        assert (
            np.array_equal(engine(noise(2, 32))["y"], first) and stream.query()
        )  # it waited there
    with pytest.raises(trtflow.TrtflowError, match="shapes a build"):
        trtflow.load(path, ort={"trt_fp16_enable": True})


@pytest.mark.parametrize(
    ("name", "version", "options", "is_refused"),
    [
        ("rtx", "1.6.1", {"version_compatible": True}, True),
        ("rtx", "1.6.1", {"timing_cache": Path("t")}, True),
        ("standard", "10.8.0", {"hardware_compatibility": "same_compute_capability"}, True),
        ("standard", "10.8.0", {"hardware_compatibility": "ampere_plus", "dla_core": 0}, False),
        ("standard", "11.2.0", {"dla_core": 0}, True),
        ("standard", "11.4.0", {"dla_core": 0, "optimization_level": 5}, False),
        ("standard", "11.4.0", {"target_gpus": ("sm89",)}, True),
    ],
)
def test_what_each_library_can_honour(name, version, options, is_refused):
    if is_refused:
        with pytest.raises(trtflow.TrtflowError, match=f"build.{next(iter(options))}"):
            library.check_options(Library(name, version), BuildOptions(**options))
    else:
        assert library.check_options(Library(name, version), BuildOptions(**options)) is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    "word",
    [
        "optimization_level=1",
        "version_compatible=true",
        "hardware_compatibility=ampere_plus",
        "timing_cache=t.cache",
    ],
)
def test_standard_tensorrts_settings(word):
    if library.find(None, to_build=True).name == "rtx":
        assert word.partition("=")[0] in refused(f"build.{word}")
    else:
        assert run(f"build.{word}").status == "verified" and Path("t.cache").exists() == (
            "timing" in word
        )


def test_a_workspace_of_zero_is_no_limit():
    result = run("pipeline=build", "+ort.trt_max_workspace_size=0", "~stages.batching")
    assert "workspace" not in open_engine(result.folder).manifest.build
