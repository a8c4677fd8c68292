"""Loading and saving graphs. Weights stay on disk or in one copy, whatever the model's size."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from trtflow.graph import inline_weights
from trtflow.graph.repairs import graphs_in, repair
from trtflow.graph.weights import refuse_lfs_pointer, weights_file
from trtflow.system.errors import TrtflowError

_INLINE_LIMIT = 2**29  # protobuf stops at 2 GiB, and needs two more copies to write a file
_SHARDS, _SMALLEST_SHARD = 8, 2**24


def read_proto(path: Path) -> onnx.ModelProto:
    """The file as it is, without large or external weights; unnamed nodes get TensorRT's names for them."""
    return _named(_parsed(path))


def _parsed(path: Path) -> onnx.ModelProto:
    refuse_lfs_pointer(path)
    try:
        proto = inline_weights.parse(path)
    except DecodeError:
        proto = onnx.ModelProto()
    if path.suffix == ".ort" and not proto.graph.output:
        raise TrtflowError(
            f"{path} is in ONNX Runtime's own format. Give the .onnx that it came from."
        )
    if not (proto.graph.output and proto.opset_import):
        raise TrtflowError(
            f"{path} is not a whole ONNX model ({path.stat().st_size} bytes).\n"
            "  It is empty, cut short or of another format: export or copy it again."
        )
    for info in (*proto.graph.input, *proto.graph.output):
        _require_tensor(info)
    return proto


def _require_tensor(info: onnx.ValueInfoProto) -> None:
    kind = (info.type.WhichOneof("value") or "tensor_type").removesuffix("_type").replace("_", " ")
    remedy = "Export the model without it."
    if info.type.sequence_type.elem_type.HasField("map_type"):
        kind, remedy = "list of maps", "With sklearn-onnx, export with options={'zipmap': False}."
    if kind != "tensor":
        raise TrtflowError(
            f'"{info.name}" is no tensor: its type is {kind}. An engine takes and gives only tensors.'
            f"\n  {remedy}"
        )


def _named(proto: onnx.ModelProto) -> onnx.ModelProto:
    for graph in graphs_in(proto.graph):
        for node in graph.node:
            node.name = node.name or f"node_of_{next(iter(node.output), node.op_type)}"
    return proto


def read(path: Path) -> ir.Model:
    """The repaired model, with functions inlined and constants as initializers; external ones unread."""
    return read_with_faults(path)[0]


def read_with_faults(path: Path) -> tuple[ir.Model, list[str]]:
    """`read`, and what had to be repaired."""
    proto = _parsed(path)
    faults = repair(proto)
    return _normalized(inline_weights.attach(ir.from_proto(_named(proto)), path)), faults


def _normalized(model: ir.Model) -> ir.Model:
    model.ir_version = max(model.ir_version, 4)  # before 4, every weight must also be an input
    passes.RemoveInitializersFromInputsPass()(model)
    if model.functions:
        passes.InlinePass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.TopologicalSortPass()(model)
    passes.NameFixPass()(model)
    return model


def load(path: Path) -> ir.Model:
    """`read`, with external weights mapped into memory."""
    model = read(path)
    mapped: dict[str, np.ndarray] = {}
    for value in initializers(model):
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor):
            # Not onnx-ir's own reader: that refuses hard links, which the cache is made of.
            name, start = str(tensor.location), tensor.offset or 0
            if name not in mapped:
                mapped[name] = np.memmap(weights_file(path, name), np.uint8, "r")
            raw = np.asarray(mapped[name][start : start + tensor.nbytes])
            if tensor.dtype.bitwidth < 8:
                value.const_value = ir.PackedTensor(raw, tensor.dtype, shape=tensor.shape)
            else:
                array = raw.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
                value.const_value = ir.Tensor(array, tensor.dtype, name=value.name)
    return model


def initializers(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def save(model: ir.Model, path: Path, *, external: bool = False) -> Path:
    """Write the model; a large one keeps its weights in `NAME.data` beside it.

    With `external`, any does. That is several times as fast to write, and to read again.
    """
    return _save(model, path, external=external or sum(_weight_bytes(model)) > _INLINE_LIMIT)


def save_for_cache(model: ir.Model, path: Path) -> Path:
    """With its weights in several files, which are hashed side by side."""
    for earlier in path.parent.glob(f"{path.stem}*.data"):  # onnx-ir does not overwrite a shard
        earlier.unlink()
    sizes = _weight_bytes(model)
    shard = max(sum(sizes) // _SHARDS, _SMALLEST_SHARD, *sizes)
    return _save(model, path, external=True, shard=shard)


def _save(model: ir.Model, path: Path, *, external: bool, shard: int | None = None) -> Path:
    passes.NameFixPass()(model)
    data = f"{path.name}.data" if external else None
    ir.save(model, path, external_data=data, size_threshold_bytes=4096, max_shard_size_bytes=shard)
    return path


def _weight_bytes(model: ir.Model) -> list[int]:
    return [value.const_value.nbytes for value in initializers(model) if value.const_value]


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """The model without the bytes of its large weights, which shape inference does not need."""
    held = {}
    for value in initializers(model):
        tensor = value.const_value
        if tensor is not None and math.prod(tensor.shape.numpy()) > 1024:
            held[value] = tensor
            value.const_value = ir.ExternalTensor(
                "unread",
                0,
                0,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=value.name or "",
            )
    try:
        return ir.to_proto(model)
    finally:
        for value, tensor in held.items():
            value.const_value = tensor


def at_least_opset(model: ir.Model, version: int) -> ir.Model:
    """ONNX's converter sees only the skeleton; the weights are put back afterwards."""
    if model.opset_imports.get("", version) >= version:
        return model
    weights = {value.name: value.const_value for value in initializers(model)}
    try:
        proto = onnx.version_converter.convert_version(skeleton(model), version)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise TrtflowError(
            f"this precision needs opset {version}, to which ONNX can't convert the model: "
            f"{' '.join(str(error).split())[-200:]}\n  Export it with opset {version} or later."
        ) from None
    converted = _normalized(ir.from_proto(proto))
    converted.ir_version = max(converted.ir_version, 10)
    for value in initializers(converted):
        value.const_value = weights.get(value.name, value.const_value)
    return converted
