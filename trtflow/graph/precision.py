"""The precision pass: decide, rewrite, and say what came of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from trtflow.artifacts import Conversion, KeptNode
from trtflow.graph import casting, io, policy, shares
from trtflow.graph.ranges import Seen
from trtflow.graph.shapes import infer_types


def convert(
    source: Path, target: Path, seen: Mapping[str, Seen] | None, data: Literal["real", "random"]
) -> Conversion:
    model = io.load(source)
    infer_types(model)
    counts = shares.operations(model, seen or {})
    kept = policy.keep_in_fp32(model, seen)
    lowered = casting.lower(model, ir.DataType.FLOAT16, kept)
    named = []
    for node in model.graph.all_nodes():
        computes = node.name in counts and shares.precision_of(node) == "fp32"
        if node in kept or (computes and node not in lowered):
            reason = kept.get(node, "its operator or its place has no fp16 form")
            named.append(KeptNode(str(node.name), reason))
    io.save(model, target)
    weights, arithmetic = shares.weight_shares(model), shares.arithmetic_shares(model, counts)
    return Conversion(weights, arithmetic, tuple(named), data)
