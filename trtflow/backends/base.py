"""All that is particular to a backend. docs/architecture.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from trtflow.artifacts import Context, Library, Manifest, Plan, Profiles, Tensor
from trtflow.backends.options import BuildOptions, Refusal
from trtflow.config.precisions import FP32
from trtflow.config.settings import Machine
from trtflow.graph.cached import facts_of
from trtflow.system import gpu
from trtflow.system.errors import TrtflowError


class Backend(ABC):
    """The defaults suit one that runs on the CPU and takes any graph."""

    name: ClassVar[str]
    file_name: ClassVar[str]
    """Of its engines, as `model.SUFFIX`."""
    loader: ClassVar[str]
    """`module.function(path, content, manifest, options) -> LoadedEngine`, imported at a load."""
    uses_gpu: ClassVar[bool] = False
    precisions: ClassVar[tuple[str, ...]] = (FP32,)
    """Those that it builds."""
    precisions_to_tune: ClassVar[tuple[str, ...]] = ()
    """Those that can be fastest, the likeliest first; else all."""
    around: ClassVar[str] = FP32
    """The default precision of what is not quantized."""
    hides_overflow: ClassVar[bool] = False
    """Whether it computes fp16 in fp32, so that validation must round the graph as well."""
    can_partition: ClassVar[bool] = False

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    @property
    @abstractmethod
    def library(self) -> Library:
        """What builds here. Its name is the backend's."""

    @classmethod
    @abstractmethod
    def requirements(cls, library: Library) -> list[str]:
        """What pip must install to run an engine that this library built."""

    @abstractmethod
    def build(
        self, path: Path, profiles: Profiles, options: BuildOptions, folder: Path, context: Context
    ) -> Plan:
        """Build the ONNX graph at `path` into a file in `folder`."""

    @property
    def device(self) -> gpu.Gpu | None:
        return gpu.find(self.machine.device) if self.uses_gpu else None

    @property
    def can_run(self) -> bool:
        return not self.uses_gpu or self.device is not None

    def fingerprint(self) -> object:
        """For cache keys: the code that parses, builds and runs."""
        return type(self).build

    def start(self) -> None:  # noqa: B027
        """Begin whatever a build would wait for."""

    def parse(self, path: Path, context: Context) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The inputs and outputs as this backend has them. Raises if it can't take the graph."""
        facts = facts_of(path, context)
        inputs = [
            replace(tensor, is_shape_tensor=facts.domains[tensor.name].kind == "shape")
            for tensor in facts.inputs
        ]
        return tuple(inputs), facts.outputs

    @property
    def never(self) -> Mapping[str, str]:
        """Operators that it builds in no precision, and why."""
        return {}

    def lacking(self, precision: str) -> dict[str, str]:
        """Operators that it is known not to build in this precision, and why."""
        return {}

    @property
    def fuses_pairs(self) -> bool:
        """Whether it wants Q/DQ typed fp16, and around residuals and pools too."""
        return False

    @property
    def builds_quickly(self) -> bool:
        """Whether a build is short enough to be made just to see if it fails."""
        return True

    def advice_on_plugins(self, operators: Sequence[str]) -> str:
        """For refused operators, of which ONNX Runtime does not know one."""
        return "ONNX Runtime lacks such an operator too. Export the model with standard ones."

    def refusals(self, path: Path, profiles: Profiles, context: Context) -> list[Refusal]:
        """The nodes that it can't take, as far as a quick trial shows."""
        return []

    def check(self, options: BuildOptions, precision: str, context: Context) -> object:
        """Refuse options that it can't honour. Returns what of this machine goes into the build."""
        for name in options.given():
            raise TrtflowError(f"build.{name} is TensorRT's; backend={self.name} can't honour it.")
        return None

    def remarks(self, plan: Plan) -> list[str]:
        """What the user should know of a plan that it has built."""
        return []

    @property
    def slow_precisions(self) -> tuple[str, ...]:
        """Those that were measured to be slower than fp16 on this device, whatever the model."""
        return ()

    def rewrites(self, precision: str) -> tuple[str, ...]:
        """The graph rewrites that were measured to make its engines faster in this precision."""
        return ()

    def variations(self) -> list[dict[str, Any]]:
        """Build settings that can change an engine's speed, for tuning to try."""
        return []

    def uses_tf32(self, asked: object) -> bool:
        """In an engine that was built with this `build.tf32`."""
        return self.uses_gpu and not (asked is False and self.can_drop_tf32)

    @property
    def can_drop_tf32(self) -> bool:
        return False

    @classmethod
    def compiles_at_load(cls, library: Library) -> bool:
        """Whether a new shape waits for a compiler. Each padded size then gets its own profile."""
        return False

    @classmethod
    def can_hang_on_loops(cls, library: Library) -> bool:
        return False

    @classmethod
    def triton_backend(cls, manifest: Manifest) -> str | None:
        """The backend of Triton's own that reads this engine, if one does."""
        return None
