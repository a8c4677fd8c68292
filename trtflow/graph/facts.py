"""What is known of an ONNX file. Plain values, so a cached run never has to import ONNX."""

from dataclasses import dataclass
from typing import Literal

from trtflow.artifacts import Shape, Tensor

WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")
"""The operators that are quantized, where one operand is a weight."""
PRODUCTS = ("MatMul", "Gemm")
"""Those whose fp16 kernels TensorRT can be told to add up in fp32."""
Scale = Literal["normal", "small", "unit", "pixels"]
"""Of random inputs."""


@dataclass(frozen=True)
class Domain:
    """The values that are valid for an input. Integers run from `low` to below `high`."""

    kind: Literal["any", "mask", "padding", "positive", "unit", "integer", "length", "shape"] = (
        "any"
    )
    low: int = 0
    high: int = 2
    compared: tuple[float, ...] = ()
    """The constants that the graph compares it with, or what it computes from it."""
    choices: tuple[int, ...] = ()
    """Valid integers that the graph tells from the rest, such as a sample rate or a table's keys."""


@dataclass
class Seen:
    """A tensor's peak magnitudes: highest and lowest in typical samples, and in the worst case."""

    high: float = 0.0
    low: float = float("inf")
    worst: float = 0.0
    shape: Shape = ()


@dataclass(frozen=True)
class Facts:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: dict[str, int]
    weights: dict[str, int]
    """Each external file, and the size that it must have at least."""
    domains: dict[str, Domain]
    precision: str
    sources: dict[str, frozenset[str]]
    """For each output, the inputs whose values it depends on."""
    branches: dict[str, frozenset[str]]
    """The same for the condition of each If node that has any."""
    labelled_outputs: tuple[str, ...]
    has_decisions: bool
    special_sizes: tuple[int, ...]
    row_hazard: str | None
    repairs: tuple[str, ...]
    """The faults for which neither the reference nor the builder gets the file as it is."""
    expansions: tuple[str, ...]
    """What the builder gets in another form, and the reference as it is."""
    with_quantized_weights: tuple[str, ...]
    """Operators."""
    is_mostly_inline_floats: bool
    """Whether nearly all of the file is weights that a reader can leave in it."""
    has_namesakes: bool
    """Whether a node only has the name of a standard operator."""

    @property
    def is_random(self) -> bool:
        return any(operator.startswith("Random") for operator in self.operators)
