"""The builder's settings, and a refused node: the plain values that cross into its process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from trtflow.flow.typed import AnyCase, Size
from trtflow.system.errors import TrtflowError, listed

Hardware = Annotated[Literal["ampere_plus", "same_compute_capability"], AnyCase]


@dataclass(frozen=True)
class BuildOptions:
    """The build stage's settings. Those with `compare=False` don't change the engine."""

    workspace: Annotated[Size | None, "Limit of a layer's scratch memory, such as 4GiB."] = None
    tf32: Annotated[bool | None, "Let fp32 products round to TF32; on unless false."] = None
    target_gpus: Annotated[
        tuple[Annotated[str, AnyCase], ...], "RTX: GPUs such as [sm86,sm89] or current; else any."
    ] = ()
    max_aux_streams: Annotated[int | None, Field(ge=0), "Streams for layers in parallel."] = None
    sparsity: Annotated[bool | None, "Use kernels for 2:4 sparse weights."] = None
    refit: Annotated[bool | None, "Let the engine's weights be replaced later."] = None
    optimization_level: Annotated[
        int | None, Field(ge=0, le=5), "Standard TensorRT: search effort, 0 to 5."
    ] = None
    timing_cache: Annotated[
        Path | None, "Standard TensorRT: the timing cache's file; by default one in the cache."
    ] = field(default=None, compare=False)
    version_compatible: Annotated[bool | None, "Standard TensorRT: let later versions load it."] = (
        None
    )
    hardware_compatibility: Annotated[
        Hardware | None, "Standard TensorRT: ampere_plus or same_compute_capability."
    ] = None
    dla_core: Annotated[int | None, Field(ge=0), "Standard TensorRT: build for this DLA core."] = (
        None
    )
    gpu_fallback: Annotated[
        bool | None, "With DLA: run what it lacks on the GPU; on unless false."
    ] = None
    timeout: Annotated[float, Field(gt=0), "Seconds after which the builder is stopped."] = field(
        default=14400, compare=False
    )
    lenient: ClassVar[bool] = False

    def given(self) -> dict[str, object]:
        """Those that ask the builder for something."""
        given = {name: value for name, value in vars(self).items() if value not in (None, ())}
        del given["timeout"]
        if not self.version_compatible:
            given.pop("version_compatible", None)
        return given


class PartOptions(BuildOptions):
    """A part's range is an estimate, so its min and max need not be consistent."""

    lenient = True


@dataclass(frozen=True)
class Refusal:
    node: str
    operator: str
    reason: str


@dataclass(frozen=True)
class NoPlan:
    """The builder gave up, and blamed no node."""

    reason: str


class CannotBuild(TrtflowError):
    """The backend does not take this graph with these settings. Stages add the remedy."""

    refusals: Sequence[Refusal] = ()


class Unsupported(CannotBuild):
    def __init__(self, library: object, refusals: Sequence[Refusal]) -> None:
        alike: dict[tuple[str, str], list[str]] = {}
        for each in refusals:
            alike.setdefault((each.operator, each.reason), []).append(each.node)
        lines = [f"{listed(nodes, 3)} ({op}): {why}" for (op, why), nodes in alike.items()]
        count = "1 node" if len(refusals) == 1 else f"{len(refusals)} nodes"
        super().__init__("\n  ".join([f"{library} can't take {count}:", *lines]))
        self.refusals = refusals
