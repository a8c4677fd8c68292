"""What a conversion is asked for. Plain values, for cache keys."""

from dataclasses import dataclass, field
from typing import Literal

Scale = Literal["normal", "small", "unit", "pixels"]
"""Of random inputs."""
QUANTIZED = ("int8", "fp8")
WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")
"""The operators that are quantized, where one operand is a weight."""
PRODUCTS = ("MatMul", "Gemm")
"""Those whose fp16 kernels TensorRT can be told to add up in fp32."""


def default_around(backend: str) -> str:
    return "fp32" if backend == "onnxruntime" else "fp16"


@dataclass(frozen=True)
class Request:
    """`pins` holds patterns by precision; `lacking`, operators that the backend can't lower."""

    precision: str
    pins: dict[str, tuple[str, ...]] = field(default_factory=dict)
    lacking: dict[str, str] = field(default_factory=dict)
    for_cpu: bool = False
    around: str = "fp16"
    """The precision of what is not quantized."""
    fp32_sums: bool = False
