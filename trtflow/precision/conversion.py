"""The precision pass: decide, rewrite, and say what came of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from trtflow.artifacts import Conversion, KeptNode
from trtflow.config.precisions import FP16, FP32, precision_named
from trtflow.graph import casting, io
from trtflow.graph.facts import PRODUCTS, Seen
from trtflow.graph.shapes import infer_types
from trtflow.precision import placement, policy, quantize, shares
from trtflow.precision.pins import pinned
from trtflow.precision.request import Request


def convert(
    source: Path,
    target: Path,
    seen: Mapping[str, Seen] | None,
    data: Literal["real", "random"],
    request: Request,
    peaks: Mapping[str, float] | None = None,
) -> Conversion:
    model, precision = io.load(source), precision_named(request.precision)
    infer_types(model)
    counts = shares.operations(model, seen or {})
    pins = pinned(model, request.pins, request.optimization)
    guarded = policy.keep_in_fp32(model, seen, narrow=precision.can_overflow)
    kept = {str(node.name): why for node, why in guarded.items() if node.name not in pins}
    kept |= {name: "pinned" for name, pin in pins.items() if pin == FP32}
    if precision.opset:
        model = io.at_least_opset(model, precision.opset)
        infer_types(model)
    unquantized: dict[str, str] = {}
    quantized: list[str] = []
    if precision.is_quantized:
        for node in quantize.candidates(model):
            name, operand = str(node.name), node.inputs[0] and node.inputs[0].name
            reason = "pinned" if name in pins else request.lacking.get(node.op_type)
            if not (precision.is_integer or request.for_cpu) and not quantize.suits_fp8(node):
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
            if request.fuses_pairs:
                placement.add_pairs(model, quantized, {*kept, *pins}, peaks or {}, precision)
            infer_types(model)
    else:
        lacking = (n for n in model.graph.all_nodes() if n.op_type in request.lacking)
        kept |= {str(node.name): request.lacking[node.op_type] for node in lacking}
    named = [KeptNode(name, why, FP32) for name, why in kept.items()]
    if precision.is_quantized and request.around == FP32:
        if low := {name for name, pin in pins.items() if pin == FP16}:
            rest = {node for node in model.graph.all_nodes() if node.name not in low}
            casting.lower(model, ir.DataType.FLOAT16, rest)
        named += [KeptNode(name, why, pins.get(name, FP32)) for name, why in unquantized.items()]
    else:
        dtype = ir.DataType.FLOAT16 if precision.is_quantized else ir.DataType[precision.onnx_type]
        wide = set(kept)
        if request.fuses_pairs:
            placement.fit_scales_to_fp16(model)
        else:  # in fp16, TensorRT-RTX's quantized products give NaN, so their Q/DQ stay typed fp32
            pairs = ("QuantizeLinear", "DequantizeLinear")
            wide |= {*quantized, *(str(n.name) for n in model.graph if n.op_type in pairs)}
        casting.lower(model, dtype, {node for node in model.graph.all_nodes() if node.name in wide})
        named += [KeptNode(name, why, FP16) for name, why in unquantized.items()]
        named += [
            KeptNode(str(node.name), "its operator or its place has no 16-bit form", FP32)
            for node in model.graph.all_nodes()
            if node.name in counts.keys() - kept and shares.precision_of(node) == FP32
        ]
    weights, arithmetic = shares.weight_shares(model), shares.arithmetic_shares(model, counts)
    for node in list(model.graph.all_nodes()) if request.fp32_sums else ():
        if node.op_type in PRODUCTS and shares.precision_of(node) == FP16:
            casting.widen(node)  # TensorRT makes one fp16 kernel of it and its Casts
    io.save_for_cache(model, target)
    conversion = Conversion(weights, arithmetic, tuple(named), data, tuple(quantized))
    return request.optimization.renamed(conversion) if request.optimization else conversion
