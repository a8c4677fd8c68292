"""Large files are hashed once, and never taken for what they no longer are."""

import hashlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import graphs
import trtflow
from conftest import run, statuses
from trtflow import cli
from trtflow.graph import io
from trtflow.precision import lowering
from trtflow.system import files, hashing
from trtflow.system.errors import TrtflowError
from trtflow.system.worker import Worker

CONTENT = np.random.default_rng(0).bytes(2**23 + 3)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def large():
    Path("large").write_bytes(CONTENT)
    return Path("large")


@pytest.fixture
def hashed(monkeypatch):
    """The large files that this process reads to hash them."""
    names, of_file = [], hashing._of_file

    def noting(path, *rest):
        if path.stat().st_size > 2**23:
            names.append(path.name)
        return of_file(path, *rest)

    monkeypatch.setattr(hashing, "_of_file", noting)
    return names


def change_one_byte(path):
    """As `cp -p` does, which keeps the size and the date."""
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(stat.st_size // 2)
        byte = file.read(1)
        file.seek(stat.st_size // 2)
        file.write(bytes([byte[0] ^ 1]))
    while (
        path.stat().st_ctime_ns == stat.st_ctime_ns or path.stat().st_mtime_ns != stat.st_mtime_ns
    ):
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def wide_model():
    weights = {name: graphs.noise(1536, 1536, scale=0.02, seed=ord(name)) for name in "abc"}
    return graphs.write(
        """(float[2,1536] x) => (float[2,1536] y) {
            p = MatMul(x, a)\n q = Tanh(p)\n r = MatMul(q, b)\n s = Tanh(r)\n y = MatMul(s, c) }""",
        **weights,
    )


def test_links_copies_and_threads_share_one_hash(large, hashed):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(hashing.sha256, [large] * 4)) == {SHA256}
    files.link(large, Path("link"))
    files.copy(Path("link"), Path("copy"))
    assert hashing.of_each(map(Path, ["large", "link", "copy"])) == [SHA256] * 3
    assert hashed == ["large"] and hashing.read(Path("copy")) == (CONTENT, SHA256)


@pytest.mark.parametrize("name", ["large", "link", "copy"])
def test_a_changed_file_is_hashed_again(large, name):
    hashing.sha256(large)
    files.link(large, Path("link"))
    files.copy(large, Path("copy"))
    change_one_byte(path := Path(name))
    files.link(path, Path("later"))
    right = hashlib.sha256(path.read_bytes()).hexdigest()
    assert hashing.read(path) == (path.read_bytes(), None)
    assert hashing.sha256(path) == hashing.sha256(Path("later")) == right != SHA256


def test_a_file_that_is_replaced_as_it_is_read_gives_one_whole_version(large, monkeypatch):
    hashing.sha256(large)
    read, other = hashing._read_in_parts, CONTENT[::-1] + b"more"

    def replaced_first(*call):
        Path("other").write_bytes(other)
        Path("other").replace(large)
        return read(*call)

    monkeypatch.setattr(hashing, "_read_in_parts", replaced_first)
    assert hashing.read(large) == (other, None)


def test_hashes_go_to_a_worker_and_come_back(large, hashed):
    other = files.copy(large, Path("other"))
    hashing.learn({hashing.version_of(other): "what the caller knows"})
    with Worker() as worker:
        assert worker.call("trtflow.system.hashing.sha256", other) == "what the caller knows"
        worker.call("trtflow.system.hashing.sha256", large)
    assert hashing.sha256(large) == SHA256 and not hashed


def test_the_command_line_hashes_its_model_in_the_background(large, monkeypatch):
    done = threading.Event()
    monkeypatch.setattr(hashing, "_of_file", lambda path, _: path == large and done.set())
    with pytest.raises(TrtflowError):
        cli.dispatch(["model=large", "model=absent", "tracking.enabled=false", "no_such_key=1"])
    assert done.wait(10)


def test_a_build_hashes_its_model_once_and_its_plan_in_the_builder(hashed):
    result = run("pipeline=build", wide_model())
    assert hashed == ["m.onnx"]
    assert result.engine.sha256 == hashlib.sha256(result.engine.path.read_bytes()).hexdigest()


def test_a_cached_graph_in_shards_has_the_hash_of_its_survey_and_is_checked_whole(monkeypatch):
    monkeypatch.setattr(io, "_SMALLEST_SHARD", 2**20)
    words = ["pipeline=build", "precision=fp16", "backend=onnxruntime", wide_model()]
    first = run(*words)
    shards = sorted(Path("outputs/cache/entries").glob("*/converted*.data"))
    assert len(shards) == 3
    monkeypatch.setattr(lowering, "list_weights_beside", lambda *_: None)
    assert statuses(run(*words))["build"] == "cached"
    change_one_byte(shards[-1])
    again = run(*words)
    assert statuses(again)["convert"] == "done" and again.engine.sha256 == first.engine.sha256


def test_a_users_load_hashes_what_it_reads_whatever_is_known():
    engine = run("pipeline=build", "backend=onnxruntime", wide_model()).engine
    change_one_byte(engine.path)
    hashing.learn({hashing.version_of(engine.path): engine.sha256})
    with pytest.raises(TrtflowError, match="checksum"):
        trtflow.load(engine.path)


def test_a_thread_that_outlives_the_main_one_loads_an_engine():
    engine = run("pipeline=build", "backend=onnxruntime", wide_model()).engine
    code = f"""
import threading, trtflow
def serve():
    threading.main_thread().join()
    print(trtflow.load({str(engine.path)!r}).inputs[0].name)
threading.Thread(target=serve).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "x\n"


def test_a_graph_that_is_saved_again_leaves_no_earlier_shard(monkeypatch):
    wide_model()
    for shards, count in ((8, 3), (1, 1)):
        monkeypatch.setattr(io, "_SHARDS", shards)
        io.save_for_cache(io.load(Path("m.onnx")), Path("saved.onnx"))
        assert len(list(Path().glob("saved*.data"))) == count


def test_a_tensor_that_is_larger_than_a_shard_gives_no_warning(monkeypatch, caplog):
    monkeypatch.setattr(io, "_SMALLEST_SHARD", 2**10)
    graphs.dense()
    io.save_for_cache(io.load(Path("m.onnx")), Path("saved.onnx"))
    assert not caplog.records
