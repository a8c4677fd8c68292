from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from trtflow import backends
from trtflow.artifacts import Context, Model, Network, Profiles, Settings, Skipped
from trtflow.config.precisions import FP16, FP32, precision_named
from trtflow.graph.cached import content_hash, for_next_stage
from trtflow.graph.facts import WEIGHTED, Scale
from trtflow.precision import tables
from trtflow.precision.request import Request
from trtflow.system import files
from trtflow.system.errors import TrtflowError, listed


def convert(
    model: Model,
    network: Network,
    profiles: Profiles,
    settings: Settings,
    context: Context,
    *,
    fp32: Annotated[
        tuple[str, ...], "Nodes to keep in fp32: names, patterns with *, or operators."
    ] = (),
    fp16: Annotated[
        tuple[str, ...], "Nodes to put in fp16: unquantized, and past the guards."
    ] = (),
    fp32_sums: Annotated[
        bool, "Have fp16 matrix products add up in fp32; else TensorRT may add in fp16."
    ] = False,
    scales: Annotated[
        tuple[Scale, ...],
        Field(min_length=1),
        "Without `data`, the inputs to be right on: normal, small, unit (0 to 1), pixels (0 to 255).",
    ] = ("normal", "small", "unit", "pixels"),
    around: Annotated[
        Literal["fp16", "fp32"] | None, "The precision around int8 or fp8; fp16, or fp32 on a CPU."
    ] = None,
    calibration: Annotated[
        Literal["max", "percentile", "entropy"] | None,
        "How int8 and fp8 ranges follow from `data`: max (the default), percentile or entropy.",
    ] = None,
    table: Annotated[
        Path | None, "A calibration table of TensorRT's or ONNX Runtime's to use."
    ] = None,
    native_table: Annotated[
        bool | None, "Insist that the table is, or is not, TensorRT's own."
    ] = None,
) -> Network:
    """Rewrite the graph in the asked precision; nodes that it would ruin stay in a higher one."""
    asked = precision_named(settings.precision)
    has_no_effect = {
        "fp32": fp32 and asked.name == FP32,
        "fp16": fp16 and asked.name == FP32,
        "fp32_sums": fp32_sums and not asked.can_overflow,
        "calibration": calibration and not asked.is_quantized,
        "table": table and not asked.is_quantized,
    }
    for name in filter(has_no_effect.get, has_no_effect):
        context.warn(f"convert.{name} has no effect with precision={asked.name}.")
    if asked.name == FP32:
        raise Skipped("precision is fp32")
    if network.precision != FP32:
        context.warn(f"the model is already {network.precision}, so it is taken as it is.")
        raise Skipped(f"the model is already {network.precision}")
    if fp16 and not asked.can_overflow:
        raise TrtflowError(
            f"convert.fp16 has no place in a {asked.name} engine. Pin to convert.fp32."
        )
    from trtflow.precision.lowering import Lowering

    tables.require_ranges(asked.name, settings.data, table)
    if calibration and table:
        raise TrtflowError("convert.table holds the ranges already. Leave out convert.calibration.")
    calibrates = asked.is_quantized and not table
    lowering = Lowering(
        model, network, profiles, settings.sampling, context, scales, calibrates=calibrates
    )
    peaks = None
    if asked.is_quantized:
        peaks = tables.read(table, native_table) if table else lowering.peaks(calibration or "max")
        if network.optimization:
            peaks = tables.under_both_names(peaks, network.optimization.tensors)
        files.write_text(context.folder / tables.FILE, tables.write(peaks))
    backend = backends.create(settings.backend, settings.machine)
    request = Request(
        asked.name,
        pins={FP16: fp16, FP32: fp32},
        lacking=backend.lacking(asked.name),
        for_cpu=not backend.uses_gpu,
        fuses_pairs=backend.fuses_pairs,
        around=around or backend.around,
        fp32_sums=fp32_sums,
        optimization=network.optimization,
    )
    path, conversion = lowering.rewrite(request, peaks, backend, is_cut=settings.partition.enabled)
    conversion = replace(
        conversion, calibrated=lowering.calibrates, scales=() if settings.data else scales
    )
    precision = conversion.reached(settings.precision)
    if precision != settings.precision:
        why = f": {conversion.kept[-1].reason}" if conversion.kept else ""
        if asked.is_quantized and not network.operators.keys() & WEIGHTED:
            why = ": convolutions and products are quantized, not recurrent layers or other nodes"
        if not why and any(tensor.dtype == "float64" for tensor in model.inputs):
            why = ": only fp32 nodes are converted. Export the model in float32"
        context.warn(f"no node is in {settings.precision}, so the engine is {precision}{why}.")
    if any("random inputs" in each.reason for each in conversion.kept):
        context.warn(
            "some nodes stay in fp32 in case inputs run from 0 to 255. If yours don't, give `data`,"
            " or:  'convert.scales=[normal,unit]'"
        )
    if unranged := [each.node for each in conversion.kept if "calibration table" in each.reason]:
        context.warn(
            f"not quantized, as no range is known for their inputs: {listed(unranged, 5)}."
        )
    path = for_next_stage(path, context)
    sha256 = content_hash(path, context)
    return replace(network, path=path, sha256=sha256, precision=precision, conversion=conversion)
