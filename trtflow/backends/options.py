"""The builder's settings, and a refused node: the plain values that cross into its process."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from trtflow.flow.errors import TrtflowError


@dataclass(frozen=True)
class BuildOptions:
    """The build stage's settings, described there. None leaves the default."""

    workspace: int | None = None
    tf32: bool | None = None
    target_gpus: tuple[str, ...] | None = None
    max_aux_streams: int | None = None
    sparsity: bool | None = None
    refit: bool | None = None
    optimization_level: int | None = None
    version_compatible: bool | None = None
    hardware_compatibility: str | None = None
    dla_core: int | None = None
    gpu_fallback: bool | None = None
    timing_cache: Path | None = field(default=None, compare=False)
    lenient: bool = field(default=False, compare=False)
    """For a part, whose range is an estimate: its min and max need not be consistent."""
    timeout: float | None = field(default=None, compare=False)

    def given(self) -> dict[str, object]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        values["timing_cache"] = self.timing_cache
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Refusal:
    node: str
    operator: str
    reason: str


class Unsupported(TrtflowError):
    def __init__(self, library: object, refusals: list[Refusal]) -> None:
        lines = [f"  {each.node} ({each.operator}): {each.reason}" for each in refusals]
        count = "1 node" if len(lines) == 1 else f"{len(lines)} nodes"
        super().__init__(
            "\n".join([f"{library} can't take {count}:", *lines])
            + "\n  Run them on ONNX Runtime and the rest on TensorRT:  partition.enabled=true"
        )
        self.refusals = refusals
