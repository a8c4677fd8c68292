"""Type and shape inference, and finding sizes that the graph itself contradicts."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
from onnx.shape_inference import InferenceError, infer_shapes

from trtflow.artifacts import Shape
from trtflow.graph import io
from trtflow.graph.repairs import graphs_in
from trtflow.graph.signatures import has_unknown_operators, spread_types

_WINDOWS = ("Conv", "MaxPool", "AveragePool")


def infer_types(model: ir.Model) -> None:
    """Give every value the type, and the shape, that ONNX can work out."""
    _infer(model)
    while has_unknown_operators(model) and spread_types(model):
        _infer(model)


def sizes_from_inputs(model: ir.Model) -> dict[str, list[int]]:
    """Each tensor's sizes, with 0 for one that is not fixed, whatever the file says of them.

    Editing a file's inputs leaves the old sizes inside its graph.
    """
    skeleton = _without_declared_shapes(io.skeleton(model))
    with suppress(InferenceError):
        skeleton = infer_shapes(skeleton, data_prop=True)
    graph = skeleton.graph
    return {
        info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        for info in (*graph.input, *graph.value_info, *graph.output)
    }


def _without_declared_shapes(skeleton: onnx.ModelProto) -> onnx.ModelProto:
    del skeleton.graph.value_info[:]
    for output in skeleton.graph.output:
        output.type.tensor_type.ClearField("shape")
    return skeleton


def _infer(model: ir.Model) -> None:
    with suppress(InferenceError):
        inferred = infer_shapes(io.skeleton(model), data_prop=True)
        known = {
            info.name: info.type
            for graph in graphs_in(inferred.graph)
            for info in (*graph.value_info, *graph.output)
        }
        for node in model.graph.all_nodes():
            for value in node.outputs:
                if value.name in known and (value.type is None or value.shape is None):
                    value.type = ir.serde.deserialize_type_proto_for_type(known[value.name])
                    value.shape = ir.serde.deserialize_type_proto_for_shape(known[value.name])


class SizeCheck:
    """Tries input shapes on a graph. For its `shape_tensors`, a shape stands for the values."""

    def __init__(self, skeleton: onnx.ModelProto, shape_tensors: Collection[str]) -> None:
        self._model, self._shape_tensors = _without_declared_shapes(skeleton), shape_tensors
        self.nodes = max(len(skeleton.graph.node), 1)
        # If ONNX does not follow this graph at any size, the builder will be the judge.
        self._is_followed = not _strict_error(skeleton)

    def contradiction(self, shapes: Mapping[str, Shape]) -> str | None:
        """The node that can't work with these shapes, and why."""
        if not self._is_followed:
            return None
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph = model.graph
        for info in list(graph.input):
            tensor = info.type.tensor_type
            if info.name in self._shape_tensors:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
                array = np.array(shapes[info.name], dtype).reshape([-1] * len(tensor.shape.dim))
                graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
                graph.input.remove(info)
            else:
                for dim, size in zip(tensor.shape.dim, shapes[info.name], strict=True):
                    dim.dim_value = size
        return _broken_node(infer_shapes(model, data_prop=True).graph) or _strict_error(model)


def _strict_error(model: onnx.ModelProto) -> str | None:
    try:
        infer_shapes(model, strict_mode=True, data_prop=True)
    except InferenceError as error:
        if "ParseData" not in str(error):  # that is ONNX failing to read a value, not a wrong size
            return str(error).splitlines()[0].rpartition("Inference error(s): ")[2]
    return None


def _broken_node(graph: onnx.GraphProto) -> str | None:
    sizes = {
        info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        for info in (*graph.input, *graph.value_info, *graph.output)
        if info.type.tensor_type.HasField("shape")
        and all(dim.HasField("dim_value") for dim in info.type.tensor_type.shape.dim)
    }
    sizes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Reshape" and {node.input[0], node.output[0]} <= sizes.keys():
            before, after = sizes[node.input[0]], sizes[node.output[0]]
            if math.prod(before) != math.prod(after):
                return f'node "{node.name}" reshapes {before} to {after}'
        elif node.op_type in _WINDOWS and {node.input[0], node.output[0]} <= sizes.keys():
            before, after = sizes[node.input[0]], sizes[node.output[0]]
            is_empty = min(after[2:], default=1) <= 0
            if min(before) > 0 and (is_empty or _is_under_filter(node, before, sizes)):
                return f'node "{node.name}" has a window that is larger than its input, {before}'
    return None


def _is_under_filter(
    node: onnx.NodeProto, shape: list[int], sizes: Mapping[str, list[int]]
) -> bool:
    """ONNX's inference rounds toward zero, so it gives an input just under a strided filter a place."""
    if node.op_type != "Conv" or not (kernel := sizes.get(node.input[1], [])[2:]):
        return False
    given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    if given.get("auto_pad", b"").startswith(b"SAME"):
        return False
    pads = np.reshape(given.get("pads", [0, 0] * len(kernel)), (2, -1)).sum(0)
    reach = (np.array(kernel) - 1) * given.get("dilations", 1) + 1
    return bool((shape[2:] + pads < reach).any())
