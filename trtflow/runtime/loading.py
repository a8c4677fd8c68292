"""`trtflow.load`: find an engine, check that it can run here, and load it."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from trtflow import sources
from trtflow.artifacts import Library, Manifest
from trtflow.backends import gpu
from trtflow.backends.tensorrt import library
from trtflow.flow.digest import digest
from trtflow.flow.errors import TrtflowError
from trtflow.manifest import check_integrity, find_engine, read_manifest
from trtflow.runtime.base import LoadedEngine


def load(
    source: str | os.PathLike[str] | bytes,
    *,
    device: int = 0,
    stream: Any = None,
    max_graphs: int = 256,
    max_memory: int | None = None,
    kernel_cache: str | os.PathLike[str] | bool = True,
    prepare: bool = True,
    tracking_uri: str | None = None,
) -> LoadedEngine:
    """Load an engine from a path, a run's folder, bytes, `runs:/…` or `models:/…`.

    An engine is code: load only those whose author you trust.

    Args:
        device: Which GPU.
        stream: The caller's CUDA stream, for every call.
        max_graphs: How many shapes may keep buffers and a CUDA graph of their own.
        max_memory: How many bytes of the GPU those may hold; by default an eighth of it.
        kernel_cache: A folder for compiled kernels, True for the user's cache, or False.
        prepare: Compile each profile's opt shapes now, rather than in the first call.
        tracking_uri: The MLflow server or store, for `runs:/` and `models:/`.
    """
    if isinstance(source, str) and sources.is_mlflow(source):
        with tempfile.TemporaryDirectory() as folder:
            fetched = sources.fetch_engine(source, Path(folder), sources.store_uri(tracking_uri))
            return load(
                fetched,
                device=device,
                stream=stream,
                max_graphs=max_graphs,
                max_memory=max_memory,
                kernel_cache=kernel_cache,
                prepare=prepare,
            )
    manifest = None
    if isinstance(source, bytes | bytearray | memoryview):
        path, plan = Path("the engine"), bytes(source)
    else:
        path = find_engine(Path(source))
        plan, manifest = path.read_bytes(), read_manifest(path)
    sha256 = hashlib.sha256(plan).hexdigest()
    if manifest:
        check_integrity(path, manifest, len(plan), sha256)
        if manifest.backend == "onnxruntime":
            from trtflow.runtime.cpu import OnnxRuntimeEngine

            return OnnxRuntimeEngine(path, plan, manifest)

    reader = _reader(path, plan, manifest)
    found = gpu.require(device, "running an engine")
    if manifest:
        _check_gpu(manifest, found)

    from trtflow.backends.tensorrt.engine import NativeEngine
    from trtflow.runtime import cuda, kernels
    from trtflow.runtime.engine import TensorRTEngine

    with cuda.device(device):
        native = NativeEngine(library.load(reader.name), plan)
        saved = None
        if kernel_cache is not False:
            home = kernels.default_folder() if kernel_cache is True else Path(kernel_cache)
            saved = kernels.KernelFile(native, home, digest((sha256, found)))
    engine = TensorRTEngine(
        native,
        cuda.device(device),
        manifest,
        saved,
        stream=stream,
        max_graphs=max_graphs,
        max_memory=found.memory // 8 if max_memory is None else max_memory,
    )
    if prepare:
        engine.prepare()
    return engine


def _reader(path: Path, plan: bytes, manifest: Manifest | None) -> Library:
    """The installed library that can read this plan."""
    header = library.read_header(plan)
    if header.size is not None and len(plan) < header.size:
        raise TrtflowError(
            f"{path} is cut short: {len(plan)} of {header.size} bytes.\n  Copy or build it again."
        )
    built = manifest.library if manifest else header.library
    if built is None:
        raise TrtflowError(
            f"{path} is not a TensorRT plan.\n  To build one from ONNX:  python -m trtflow model=FILE"
        )
    found = library.find(built.name, wanted=built.version)
    if built.version and not library.reads(found, built):
        raise TrtflowError(
            f"{path} was built with {built}, but this is {found}.\n"
            f"  Build it again here, or:  pip install {library.requirement(built.name, built.version)}"
        )
    return found


def _check_gpu(manifest: Manifest, found: gpu.Gpu) -> None:
    if not {"any", found.capability} & {*manifest.target_gpus}:
        raise TrtflowError(
            f"this engine was built for {', '.join(manifest.target_gpus)}, but the GPU is {found}.\n"
            "  Build it again on this GPU, or choose another with `device`."
        )
