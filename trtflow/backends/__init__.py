"""What builds engines: TensorRT, or ONNX Runtime as a baseline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from trtflow.artifacts import Context, Library, Plan, Profiles, Settings, Tensor
from trtflow.backends.options import BuildOptions, Refusal


class Backend(Protocol):
    library: Library
    never: Mapping[str, str]
    """Operators that it builds in no precision, and why."""

    def lacking(self, precision: str) -> dict[str, str]:
        """Operators that it is known not to build in this precision, and why."""

    def refusals(self, path: Path, profiles: Profiles, context: Context) -> list[Refusal]:
        """The nodes that it can't take, as far as a quick trial shows."""

    def parse(self, path: Path, context: Context) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The inputs and outputs as this backend has them. Raises if it can't take the graph."""

    def variations(self) -> list[dict[str, Any]]:
        """Build settings that can change an engine's speed, for tune to try."""

    def fingerprint(self) -> object:
        """The code that parses and builds, for cache keys."""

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
