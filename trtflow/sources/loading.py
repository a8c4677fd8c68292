"""`trtflow.load`: an engine from wherever it is kept."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trtflow.config import provider_options
from trtflow.config.settings import Store
from trtflow.runtime import loading
from trtflow.runtime.base import LoadedEngine, PathLike
from trtflow.sources import mlflow_store
from trtflow.sources.mlflow_worker import mlflow_worker
from trtflow.system.errors import TrtflowError


def load(
    source: PathLike | bytes,
    *,
    device: int | None = None,
    stream: Any = None,
    max_graphs: int = 256,
    max_memory: int | None = None,
    kernel_cache: PathLike | bool = True,
    prepare: bool = True,
    merge: bool = True,
    max_queue: int = 1024,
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
        prepare: Make the padded sizes and each profile's opt shapes ready now, not in a call.
        merge: Let calls that wait together run as one batch, if the manifest shows that they can.
        max_queue: How many calls may wait. Further ones wait to join them.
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
    with ExitStack() as stack:
        if isinstance(source, str) and mlflow_store.is_mlflow(source):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            source = mlflow_worker.ask("fetch_engine", Store(tracking_uri), source, folder)
        return loading.load(
            source,
            device=given["device"] or 0,
            stream=given["stream"],
            max_graphs=max_graphs,
            max_memory=max_memory,
            kernel_cache=kernel_cache,
            prepare=prepare,
            merge=merge,
            max_queue=max_queue,
            key=key,
            key_file=key_file,
            decryption_library=given["encryption.library"],
            plugins=plugins,
        )
