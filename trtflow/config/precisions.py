"""Every precision, one row each."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from trtflow.flow.typed import AnyCase
from trtflow.system.errors import listed

FP32, FP16 = "fp32", "fp16"
"""The precision that models arrive in, and the one that pins and quantized graphs fall back to."""
OTHER_CALIBRATIONS = ("percentile", "entropy")
"""Those to try when `max` misses."""


@dataclass(frozen=True)
class Precision:
    name: str
    onnx_type: str
    tolerance: float | None = None
    """The default budget. Without one, the user must give it."""
    opset: int = 0
    """The first that has all of its operators."""
    largest: float | None = None
    """For a quantized one: the value that a tensor's peak is scaled to."""
    can_overflow: bool = False
    """Whether it, or what surrounds its quantized nodes, has a narrower range than fp32."""
    on_cpu: bool = True
    """Whether ONNX Runtime's CPU provider has kernels for it."""
    on_dla: bool = False
    least_capability: int = 0
    """Of the first GPUs that compute in it, such as 89 for sm89."""

    @property
    def is_quantized(self) -> bool:
        return self.largest is not None

    @property
    def is_integer(self) -> bool:
        return "INT" in self.onnx_type

    @property
    def is_emulated_on_cpu(self) -> bool:
        """Whether the CPU must compute in fp32, and round each result."""
        return not (self.on_cpu or self.is_quantized)


# From the widest to the narrowest.
_TABLE = (
    Precision(FP32, "FLOAT", tolerance=0.005),
    Precision(FP16, "FLOAT16", tolerance=0.01, can_overflow=True, on_dla=True),
    Precision("bf16", "BFLOAT16", tolerance=0.05, opset=22, on_cpu=False, least_capability=80),
    Precision("int8", "INT8", opset=19, largest=127, can_overflow=True, on_dla=True),
    Precision(
        "fp8",
        "FLOAT8E4M3FN",
        opset=19,
        largest=448,
        can_overflow=True,
        on_cpu=False,
        least_capability=89,
    ),
)
PRECISIONS = {row.name: row for row in _TABLE}


def precision_named(name: str) -> Precision:
    """A user's stage may give a network a precision of its own, of which nothing is known."""
    return PRECISIONS.get(name) or Precision(name, "FLOAT")


def _known(name: str) -> str:
    if name not in PRECISIONS:
        raise ValueError(f"the precisions are {listed(PRECISIONS)}")
    return name


PrecisionName = Annotated[str, AnyCase, AfterValidator(_known)]
