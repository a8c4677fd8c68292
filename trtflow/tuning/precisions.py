"""Which precisions a search tries."""

from collections.abc import Mapping, Sequence
from typing import Any

from trtflow.artifacts import Network, Settings
from trtflow.backends import Backend
from trtflow.graph import io
from trtflow.graph.pins import pinned
from trtflow.graph.request import QUANTIZED, WEIGHTED
from trtflow.stages.convert import require_ranges


def to_try(
    asked: Sequence[str],
    network: Network,
    settings: Settings,
    backend: Backend,
    convert: Mapping[str, Any],
) -> list[str]:
    """Those that this model and backend allow, the likeliest winner first.

    A mistake in `convert` is refused here: it would fail only some trials, and let a slower one win.
    """
    if network.precision != "fp32":
        return [network.precision]
    if convert["fp16"] or convert["fp32"]:
        pinned(io.read(network.path), {key: convert[key] for key in ("fp16", "fp32")})
    if asked or settings.precision != "fp32":  # only the default leaves the choice open
        for precision in (chosen := list(asked or [settings.precision])):
            require_ranges(precision, settings, convert["table"])
        return chosen
    weighted = {op: network.operators.get(op, 0) for op in WEIGHTED}

    def is_possible(precision: str) -> bool:
        if precision not in QUANTIZED:
            return not (precision == "bf16" and convert["fp16"])
        lacking = sum(weighted.get(op, 0) for op in backend.lacking(precision))
        return bool(settings.data or convert["table"]) and lacking < 0.9 * sum(weighted.values())

    on_gpu = ["fp16", "fp32", "bf16", "int8", "fp8"]
    every = on_gpu if settings.backend == "tensorrt" else ["fp32", "int8", "fp16"]
    return list(filter(is_possible, every))
