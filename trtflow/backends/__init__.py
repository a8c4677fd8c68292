"""What builds engines: TensorRT, or ONNX Runtime as a baseline."""

from pathlib import Path
from typing import Protocol

from trtflow.artifacts import Context, Library, Plan, Profiles, Settings, Tensor
from trtflow.backends.options import BuildOptions


class Backend(Protocol):
    library: Library

    def parse(self, path: Path, context: Context) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The inputs and outputs as this backend has them. Raises if it can't take the graph."""

    def target(self, options: BuildOptions) -> object:
        """What of this machine goes into a build, for the cache key."""

    def build(
        self, path: Path, profiles: Profiles, options: BuildOptions, folder: Path, context: Context
    ) -> Plan: ...


def choose(settings: Settings) -> Backend:
    if settings.backend == "onnxruntime":
        from trtflow.backends.onnxruntime import OnnxRuntime

        return OnnxRuntime()
    from trtflow.backends.tensorrt.backend import TensorRT

    return TensorRT(settings)
