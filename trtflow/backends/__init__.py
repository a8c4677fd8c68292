"""What builds and runs engines: TensorRT, ONNX Runtime as a baseline, or a package's own."""

import functools

from trtflow.artifacts import Manifest
from trtflow.backends.base import Backend
from trtflow.config.settings import Machine
from trtflow.flow.typed import locate
from trtflow.system.errors import TrtflowError, unknown

__all__ = ["Backend", "create", "file_name", "named"]

ENTRY_POINTS = "trtflow.backends"
_BUILT_IN = {
    "tensorrt": "trtflow.backends.tensorrt.backend.TensorRT",
    "onnxruntime": "trtflow.backends.onnxruntime.OnnxRuntime",
}


@functools.cache
def named(name: str) -> type[Backend]:
    targets = _BUILT_IN
    if name not in targets:
        from importlib import metadata

        targets = {each.name: each.value for each in metadata.entry_points(group=ENTRY_POINTS)}
        if name not in targets:
            raise TrtflowError(unknown("backend", name, [*_BUILT_IN, *targets]))
    backend: type[Backend] = locate(targets[name])
    return backend


def create(name: str, machine: Machine) -> Backend:
    return named(name)(machine)


def file_name(manifest: Manifest) -> str:
    """What an engine is called in a run's folder."""
    name = "model.bundle" if manifest.partition else named(manifest.backend).file_name
    return f"{name}.enc" if manifest.sealed else name
