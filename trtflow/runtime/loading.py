"""`trtflow.load`: find an engine, check that it can run here, and load it."""

import hashlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trtflow import encryption, provider_options, sources
from trtflow.artifacts import Manifest
from trtflow.backends import gpu
from trtflow.backends.tensorrt import library
from trtflow.flow.digest import digest
from trtflow.flow.errors import TrtflowError
from trtflow.manifest import check_integrity, find_engine, read_manifest
from trtflow.mlflow_worker import mlflow_worker
from trtflow.runtime.base import LoadedEngine
from trtflow.runtime.compatibility import check_gpu, reader_of
from trtflow.settings import Encryption

PathLike = str | os.PathLike[str]


def load(
    source: PathLike | bytes,
    *,
    device: int | None = None,
    stream: Any = None,
    max_graphs: int = 256,
    max_memory: int | None = None,
    kernel_cache: PathLike | bool = True,
    prepare: bool = True,
    tracking_uri: str | None = None,
    key: bytes | str | None = None,
    key_file: PathLike | None = None,
    decryption_library: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    ort: Mapping[str, Any] | None = None,
) -> LoadedEngine:
    """Load an engine from a path, a run's folder, bytes, `runs:/…` or `models:/…`.

    An engine is code: load only those whose author you trust.

    Args:
        device: Which GPU; the first by default.
        stream: The caller's CUDA stream, for every call.
        max_graphs: How many shapes may keep buffers and a CUDA graph of their own.
        max_memory: How many bytes of the GPU those may hold; by default an eighth of it.
        kernel_cache: A folder for compiled kernels, True for the user's cache, or False.
        prepare: Compile each profile's opt shapes now, rather than in the first call.
        tracking_uri: The MLflow server or store, for `runs:/` and `models:/`.
        key, key_file, decryption_library: For an encrypted engine; else the environment's.
        plugins: Shared libraries with the TensorRT plugins that the engine uses.
        ort: The options of ONNX Runtime's TensorRT provider that apply at load.
    """
    given = {"device": device, "stream": stream, "encryption.library": decryption_library}
    for name, value in provider_options.translate(ort or {}, given.get).items():
        if name not in given:
            raise TrtflowError(
                f"the provider option for {name} shapes a build; give it there as +ort.NAME"
            )
        given[name] = value
    files = (key_file, given["encryption.library"])
    secret = Encryption(*(Path(each).expanduser() if each else None for each in files))
    with ExitStack() as stack:
        if isinstance(source, str) and sources.is_mlflow(source):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            store = sources.store_uri(tracking_uri)
            source = Path(mlflow_worker.ask("fetch_engine", store, source, folder))
        path, stored, manifest, sha256 = _read(source)
        content = stored
        if stored.startswith(encryption.MAGIC) or (manifest.sealed if manifest else secret.library):
            content, kernel_cache = _decrypt(path, stored, manifest, secret, key), False
        if manifest and manifest.backend == "onnxruntime":
            from trtflow.runtime.cpu import OnnxRuntimeEngine

            return OnnxRuntimeEngine(path, content, manifest)
    reader = reader_of(path, content, manifest)
    found = gpu.require(given["device"] or 0, "running an engine")
    if manifest:
        check_gpu(manifest, found, plugins)

    def load_plan(plan: bytes, described: Manifest | None = None) -> LoadedEngine:
        from trtflow.backends.tensorrt.engine import NativeEngine
        from trtflow.runtime import cuda, kernels
        from trtflow.runtime.engine import TensorRTEngine

        with cuda.device(found.index):
            api = library.load(reader.name)
            api.load_plugins([Path(each) for each in plugins])
            native, saved = NativeEngine(api, plan, manifest, found), None
            if kernel_cache is not False:
                home = kernels.default_folder() if kernel_cache is True else Path(kernel_cache)
                saved = kernels.KernelFile(
                    native, home, digest((sha256 if plan is stored else plan, found))
                )
        engine = TensorRTEngine(
            native,
            cuda.device(found.index),
            described,
            saved,
            stream=given["stream"],
            max_graphs=max_graphs,
            max_memory=found.memory // 8 if max_memory is None else max_memory,
        )
        if prepare and not (manifest and manifest.partition):  # a part's shapes were only observed
            engine.prepare()
        return engine

    if manifest and manifest.partition:
        from trtflow.runtime.bundle import BundledEngine

        return BundledEngine(content, manifest, load_plan)
    return load_plan(content, manifest)


def _read(source: PathLike | bytes) -> tuple[Path, bytes, Manifest | None, str]:
    if isinstance(source, bytes | bytearray | memoryview):
        path, content, manifest = Path("the engine"), bytes(source), None
    else:
        path = find_engine(Path(source))
        content, manifest = path.read_bytes(), read_manifest(path)
    sha256 = hashlib.sha256(content).hexdigest()
    if manifest:
        check_integrity(path, manifest, len(content), sha256)
    return path, content, manifest, sha256


def _decrypt(
    path: Path,
    sealed: bytes,
    manifest: Manifest | None,
    secret: Encryption,
    key: bytes | str | None,
) -> bytes:
    """In memory. A library is never taken from the manifest: that would run what a file names."""
    cipher = encryption.cipher_for(secret, key)
    by_key = sealed.startswith(encryption.MAGIC)
    if cipher is None or by_key != isinstance(cipher, encryption.Key):
        remedy = f"encryption.key_file=FILE, key_file= in Python, or {encryption.KEY_VARIABLE}"
        if not by_key:
            remedy = f"encryption.library=FILE, decryption_library= in Python, or {encryption.LIBRARY_VARIABLE}"
        raise TrtflowError(f"{path} is encrypted. Give {remedy}")
    plain = cipher.decrypt(sealed, path)
    if manifest and manifest.sealed and hashlib.sha256(plain).hexdigest() != manifest.sealed.sha256:
        raise TrtflowError(
            f"{path} did not decrypt to the engine that was built: the key is wrong."
        )
    return plain
