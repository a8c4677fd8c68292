import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
import pytest

import graphs
import trtflow
from conftest import HAS_GPU, QUICK, refused, run, soon
from graphs import answer, error, noise

KEY = "0f3c9a7be1d24c58a6b0977e5d41c2aa"
HERE = f"backend={'tensorrt' if HAS_GPU else 'onnxruntime'}"
XOR = r"""
#include <stdio.h>
int encrypt(const char *path, char *data, size_t size) {
    FILE *file = fopen(path, "wb");
    for (size_t i = 0; i < size; i++) fputc(data[i] ^ MASK, file);
    return fclose(file) == 0;
}
int decrypt(const char *path, char *data, size_t *size) {
    FILE *file = fopen(path, "rb");
    if (!file) return 0;
    if (!data) { fseek(file, 0, SEEK_END); *size = ftell(file); }
    else for (size_t i = 0; i < *size; i++) data[i] = fgetc(file) ^ MASK;
    return fclose(file) == 0;
}
"""


def compiled(name, mask):
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-DMASK={mask}", "-xc", "-", "-o", name],
        input=XOR,
        text=True,
        check=True,
    )
    return name


def holding_weights(*folders):
    weight = onnx.numpy_helper.to_array(onnx.load("m.onnx").graph.initializer[0])
    marks = [
        KEY.encode(),
        *(w.astype(t).tobytes()[:24] for w in (weight, weight.T) for t in ("f4", "f2")),
    ]
    files = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    return [file for file in files if any(mark in file.read_bytes() for mark in marks)]


def is_right(engine):
    with engine:
        return error(engine(noise(2, 32))["y"], answer({"x": noise(2, 32)})["y"]) < 0.01


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_no_readable_weight_and_no_key_is_left(backend, work, monkeypatch):
    words = [graphs.dense(), "+dims.batch=2", "precision=fp16", f"backend={backend}", *QUICK]
    assert holding_weights(run(*words, "output_dir=plain").folder)
    (work / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(work / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("TRTFLOW_ENCRYPTION_KEY", KEY)
    result = run(*words, "tracking.enabled=true")
    assert (
        result.engine.path.suffix == ".enc"
        and result.mlflow.model_uri
        and not result.mlflow.source_uri
    )
    assert not holding_weights("outputs", "tmp")


def test_a_killed_run_leaves_no_plain_file():
    Path("mine.py").write_text("""
import pathlib, time
from trtflow.artifacts import Plan
def wait(plan: Plan) -> None:
    pathlib.Path("where").write_text(str(plan.path))
    time.sleep(60)
""")
    command = [
        sys.executable,
        "-m",
        "trtflow",
        "tracking.enabled=false",
        "+stages.wait._target_=mine.wait",
    ]
    with subprocess.Popen(command, env=os.environ | {"TRTFLOW_ENCRYPTION_KEY": KEY}) as process:
        while not (Path("where").exists() and Path("where").read_text()):
            assert process.poll() is None
            time.sleep(0.05)
        plain = Path(Path("where").read_text())
        assert plain.exists()
        process.kill()
    assert soon(lambda: not plain.exists())


def test_right_key_wrong_key_and_changed_bytes():
    Path("key").write_bytes(f"{KEY}\r\n".encode("utf-8-sig"))
    result = run(graphs.dense(), "+dims.batch=2", HERE, "encryption.key_file=key")
    path = result.engine.path
    assert result.status == "verified" and is_right(trtflow.load(path, key=KEY))
    assert (
        run("pipeline=verify", f"engine={path}", "encryption.key_file=key", *QUICK).status
        == "verified"
    )
    assert "must be" in refused("pipeline=reproduce", f"run={result.folder}")
    sealed = bytearray(path.read_bytes())
    sealed[-40] ^= 1
    for source, key, message in [
        (path, None, "is encrypted"),
        (path, KEY[::-1], "not the key"),
        (path, "short", "16 bytes"),
        (sealed, KEY, "changed"),
    ]:
        with pytest.raises(trtflow.TrtflowError, match=message):
            trtflow.load(source, key=key)


def test_the_users_own_library_through_the_providers_options():
    options = {
        "trt_engine_decryption_enable": True,
        "trt_engine_decryption_lib_path": compiled("xor.so", 90),
    }
    result = run(
        graphs.dense(),
        "+dims.batch=2",
        HERE,
        *(f"+ort.{name}={value}" for name, value in options.items()),
    )
    assert result.status == "verified" and not holding_weights("outputs")
    assert is_right(trtflow.load(result.engine.path, ort=options))
    with pytest.raises(trtflow.TrtflowError, match="key is wrong"):
        trtflow.load(result.engine.path, decryption_library=compiled("other.so", 7))
    with pytest.raises(trtflow.TrtflowError, match="decryption_library"):
        trtflow.load(result.engine.path)


def test_a_key_for_a_plain_engine_is_refused_and_one_in_the_environment_is_not_claimed(monkeypatch):
    Path("key").write_text(KEY)
    engine = f"engine={run(graphs.dense(), '+dims.batch=2', 'backend=onnxruntime').folder}"
    for pipeline in ("verify", "export"):
        said = refused(f"pipeline={pipeline}", engine, "encryption.key_file=key")
        assert "is not encrypted" in said
    monkeypatch.setenv("TRTFLOW_ENCRYPTION_KEY", KEY)
    result = run("pipeline=verify", engine, *QUICK)
    assert not result.encrypted and "is not encrypted" in result.warnings[0]


def test_a_wrong_key_stops_a_run_before_it_copies_the_engine():
    Path("key").write_text(KEY)
    Path("other").write_text(KEY[::-1])
    built = run(graphs.dense(), "+dims.batch=2", "backend=onnxruntime", "encryption.key_file=key")
    for pipeline in ("verify", "export"):
        words = [f"pipeline={pipeline}", f"engine={built.folder}", "encryption.key_file=other"]
        assert f"not the key that {built.engine.path}" in refused(*words)


def test_verifying_without_the_key_is_refused_before_anything_is_read():
    Path("key").write_text("k" * 32)
    words = [graphs.dense(), "+dims.batch=2", "backend=onnxruntime", "encryption.key_file=key"]
    sealed = run(*words)
    assert "Give its key" in refused("pipeline=verify", f"engine={sealed.folder}")
    assert not list(Path("outputs/cache").glob("entries/*"))
