"""What a conversion is asked for. Plain values, for cache keys."""

from dataclasses import dataclass, field

from trtflow.artifacts import Optimization
from trtflow.config.precisions import FP16


@dataclass(frozen=True)
class Request:
    """`pins` holds patterns by precision; `lacking`, operators that the backend can't lower."""

    precision: str
    pins: dict[str, tuple[str, ...]] = field(default_factory=dict)
    lacking: dict[str, str] = field(default_factory=dict)
    for_cpu: bool = False
    fuses_pairs: bool = False
    """Whether the backend wants Q/DQ in fp16, and around residuals and pools too."""
    around: str = FP16
    """The precision of what is not quantized."""
    fp32_sums: bool = False
    optimization: Optimization | None = None
    """What has been rewritten in the graph, since pins use the original names."""
