"""Which precisions a search tries."""

from collections.abc import Sequence

from trtflow.artifacts import Network
from trtflow.backends import Backend
from trtflow.config.precisions import FP16, FP32, precision_named
from trtflow.flow.wiring import Pipeline
from trtflow.graph import io
from trtflow.graph.facts import WEIGHTED
from trtflow.precision.pins import pinned
from trtflow.precision.tables import require_ranges


def to_try(
    asked: Sequence[str],
    network: Network,
    backend: Backend,
    stages: Pipeline,
    data: str | None,
    *,
    has_limits: bool,
) -> list[str]:
    """Those that were `asked` for; else all that this model and backend allow, the likeliest first.

    One that is known to be slow is tried only if it `has_limits` on size or memory to meet.
    A mistake in a pin is refused here: it would fail only some trials, and let a slower one win.
    """
    if network.precision != FP32:
        return [network.precision]
    pins = {name: stages.setting(Network, name) or () for name in (FP16, FP32)}
    table = stages.setting(Network, "table")
    if any(pins.values()):
        pinned(io.read(network.path), pins)
    for precision in asked:
        require_ranges(precision, data, table)
    weighted = {op: network.operators.get(op, 0) for op in WEIGHTED}

    def is_possible(name: str) -> bool:
        precision = precision_named(name)
        if not precision.is_quantized:
            return name == FP32 or precision.can_overflow or not pins[FP16]
        if name in backend.slow_precisions and not has_limits:
            return False
        lacking = sum(weighted.get(op, 0) for op in backend.lacking(name))
        return bool(data or table) and lacking < 0.9 * sum(weighted.values())

    return list(asked or filter(is_possible, backend.precisions_to_tune or backend.precisions))
