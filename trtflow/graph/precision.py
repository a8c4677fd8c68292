"""The precision pass: decide, rewrite, and say what came of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from trtflow.artifacts import Conversion, KeptNode
from trtflow.graph import casting, io, policy, quantize, shares
from trtflow.graph.facts import Seen
from trtflow.graph.pins import pinned
from trtflow.graph.request import PRODUCTS, QUANTIZED, Request
from trtflow.graph.shapes import infer_types

# The first opsets with bf16 convolutions, and with fp8.
_OPSETS = {"bf16": 22, "int8": 19, "fp8": 19}


def convert(
    source: Path,
    target: Path,
    seen: Mapping[str, Seen] | None,
    data: Literal["real", "random"],
    request: Request,
    peaks: Mapping[str, float] | None = None,
) -> Conversion:
    model, precision = io.load(source), request.precision
    infer_types(model)
    counts, pins = shares.operations(model, seen or {}), pinned(model, request.pins)
    is_bf16 = precision == "bf16"
    kept = {
        str(n.name): why for n, why in policy.keep_in_fp32(model, seen, narrow=not is_bf16).items()
    }
    kept = {name: why for name, why in kept.items() if name not in pins}
    kept |= {name: "pinned" for name, pin in pins.items() if pin == "fp32"}
    if precision in _OPSETS:
        model = io.at_least_opset(model, _OPSETS[precision])
        infer_types(model)
    unquantized: dict[str, str] = {}
    quantized: list[str] = []
    if precision in QUANTIZED:
        for node in quantize.candidates(model):
            name, operand = str(node.name), node.inputs[0] and node.inputs[0].name
            reason = "pinned" if name in pins else request.lacking.get(node.op_type)
            if precision == "fp8" and not request.for_cpu and not quantize.suits_fp8(node):
                reason = reason or "TensorRT has no fast fp8 kernel for its channels or filter"
            if name in kept:
                continue
            if reason or not (peaks or {}).get(str(operand)):
                unquantized[name] = reason or "the calibration table has no range for its input"
            else:
                quantized.append(name)
        if quantized:
            model = quantize.quantize(
                model, set(quantized), peaks or {}, precision, request.for_cpu
            )
            infer_types(model)
    else:
        lacking = (n for n in model.graph.all_nodes() if n.op_type in request.lacking)
        kept |= {str(node.name): request.lacking[node.op_type] for node in lacking}
    named = [KeptNode(name, why, "fp32") for name, why in kept.items()]
    if precision in QUANTIZED and request.around == "fp32":
        if low := {name for name, pin in pins.items() if pin == "fp16"}:
            rest = {node for node in model.graph.all_nodes() if node.name not in low}
            casting.lower(model, ir.DataType.FLOAT16, rest)
        named += [KeptNode(name, why, pins.get(name, "fp32")) for name, why in unquantized.items()]
    else:
        dtype = ir.DataType.BFLOAT16 if is_bf16 else ir.DataType.FLOAT16
        # In fp16, TensorRT-RTX's quantized products give NaN, so their Q/DQ stay typed fp32.
        pairs = (n.name for n in model.graph if n.op_type in ("QuantizeLinear", "DequantizeLinear"))
        wide = {*kept, *quantized, *pairs}
        casting.lower(model, dtype, {node for node in model.graph.all_nodes() if node.name in wide})
        named += [KeptNode(name, why, "fp16") for name, why in unquantized.items()]
        named += [
            KeptNode(str(node.name), "its operator or its place has no 16-bit form", "fp32")
            for node in model.graph.all_nodes()
            if node.name in counts.keys() - kept and shares.precision_of(node) == "fp32"
        ]
    weights, arithmetic = shares.weight_shares(model), shares.arithmetic_shares(model, counts)
    for node in list(model.graph.all_nodes()) if request.fp32_sums else ():
        if node.op_type in PRODUCTS and shares.precision_of(node) == "fp16":
            casting.widen(node)  # TensorRT makes one fp16 kernel of it and its Casts
    io.save(model, target)
    return Conversion(weights, arithmetic, tuple(named), data, tuple(quantized))
