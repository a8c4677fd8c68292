from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from trtflow.artifacts import Context, Model, Network, Profiles, Settings, Skipped
from trtflow.flow import files
from trtflow.flow.errors import TrtflowError, listed
from trtflow.graph import tables
from trtflow.graph.facts import content_hash
from trtflow.graph.request import QUANTIZED, Scale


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
    table: Annotated[
        Path | None, "A calibration table of TensorRT's or ONNX Runtime's to use."
    ] = None,
    native_table: Annotated[
        bool | None, "Insist that the table is, or is not, TensorRT's own."
    ] = None,
) -> Network:
    """Rewrite the graph in the asked precision; nodes that it would ruin stay in a higher one."""
    unused = ["fp32"] * bool(fp32) + ["fp16"] * bool(fp16) if settings.precision == "fp32" else []
    unused += ["fp32_sums"] * (fp32_sums and settings.precision in ("fp32", "bf16"))
    for name in unused + ["table"] * bool(table and settings.precision not in QUANTIZED):
        context.warn(f"convert.{name} has no effect with precision={settings.precision}.")
    if settings.precision == "fp32":
        raise Skipped("precision is fp32")
    if network.precision != "fp32":
        context.warn(f"the model is already {network.precision}, so it is taken as it is.")
        raise Skipped(f"the model is already {network.precision}")
    if fp16 and settings.precision == "bf16":
        raise TrtflowError("convert.fp16 has no place in a bf16 engine. Pin to convert.fp32.")
    from trtflow.lowering import Lowering

    quantizes = settings.precision in QUANTIZED
    require_ranges(settings.precision, settings, table)
    lowering = Lowering(
        model, network, profiles, settings, context, scales, calibrates=quantizes and not table
    )
    peaks = None
    if quantizes:
        peaks = tables.read(table, native_table) if table else lowering.peaks()
        files.write_text(context.folder / tables.FILE, tables.write(peaks))
    path, conversion = lowering.rewrite({"fp16": fp16, "fp32": fp32}, peaks, around, fp32_sums)
    conversion = replace(
        conversion, calibrated=lowering.calibrates, scales=() if settings.data else scales
    )
    precision = conversion.reached(settings.precision)
    if precision != settings.precision:
        why = f": {conversion.kept[-1].reason}" if conversion.kept else ""
        context.warn(f"no node is in {settings.precision}, so the engine is {precision}{why}.")
    elif any("random inputs" in each.reason for each in conversion.kept):
        context.warn(
            "some nodes stay in fp32 in case inputs run from 0 to 255. If yours don't, give `data`,"
            " or:  'convert.scales=[normal,unit]'"
        )
    if unranged := [each.node for each in conversion.kept if "calibration table" in each.reason]:
        context.warn(
            f"not quantized, as no range is known for their inputs: {listed(unranged, 5)}."
        )
    sha256 = content_hash(path, context)
    return replace(network, path=path, sha256=sha256, precision=precision, conversion=conversion)


def require_ranges(precision: str, settings: Settings, table: object) -> None:
    if precision in QUANTIZED and not (settings.data or table):
        raise TrtflowError(f"{precision} is calibrated on real samples:  data=samples.npz")
