"""Type and shape inference, and finding sizes that the graph itself contradicts."""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
from onnx.shape_inference import InferenceError, infer_shapes

from trtflow.artifacts import Shape
from trtflow.graph import io


def infer_types(model: ir.Model) -> None:
    """Give every value the type, and the shape, that ONNX can work out."""
    with suppress(InferenceError):
        inferred = infer_shapes(io.skeleton(model), data_prop=True)
        known = {
            info.name: info.type
            for graph in io.proto_graphs(inferred.graph)
            for info in (*graph.value_info, *graph.output)
        }
        for node in model.graph.all_nodes():
            for value in node.outputs:
                if value.name in known and (value.type is None or value.shape is None):
                    value.type = ir.serde.deserialize_type_proto_for_type(known[value.name])
                    value.shape = ir.serde.deserialize_type_proto_for_shape(known[value.name])


def contradiction(
    skeleton: onnx.ModelProto, shapes: Mapping[str, Shape], values: Mapping[str, Shape]
) -> str | None:
    """The node that can't work with these input shapes and shape tensors' values, and why."""
    model = onnx.ModelProto()
    model.CopyFrom(skeleton)
    graph = model.graph
    del graph.value_info[:]
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    if _strict_error(model):
        return None  # ONNX does not follow this graph at any size; the builder will be the judge
    for info in list(graph.input):
        tensor = info.type.tensor_type
        if info.name in values:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            array = np.array(values[info.name], dtype).reshape([-1] * len(tensor.shape.dim))
            graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
            graph.input.remove(info)
        else:
            for dim, size in zip(tensor.shape.dim, shapes[info.name], strict=True):
                dim.dim_value = size
    return _broken_reshape(infer_shapes(model, data_prop=True).graph) or _strict_error(model)


def _strict_error(model: onnx.ModelProto) -> str | None:
    try:
        infer_shapes(model, strict_mode=True, data_prop=True)
    except InferenceError as error:
        if "ParseData" not in str(error):  # that is ONNX failing to read a value, not a wrong size
            return str(error).splitlines()[0].rpartition("Inference error(s): ")[2]
    return None


def _broken_reshape(graph: onnx.GraphProto) -> str | None:
    sizes = {
        info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        for info in (*graph.input, *graph.value_info, *graph.output)
        if info.type.tensor_type.HasField("shape")
        and all(dim.HasField("dim_value") for dim in info.type.tensor_type.shape.dim)
    }
    for node in graph.node:
        if node.op_type == "Reshape" and {node.input[0], node.output[0]} <= sizes.keys():
            before, after = sizes[node.input[0]], sizes[node.output[0]]
            if math.prod(before) != math.prod(after):
                return f'node "{node.name}" reshapes {before} to {after}'
    return None
