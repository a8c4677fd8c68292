"""Making a CPU round and overflow as a GPU does.

ONNX Runtime's CPU provider runs a chain of fp16 nodes in fp32 from end to end, which hides
overflow. Here each such node computes in fp32 and its result is cast down and up again.
"""

from pathlib import Path

import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.casting import widen
from trtflow.graph.nodes import SHAPE_ONLY, cast
from trtflow.graph.session import Session
from trtflow.graph.shapes import infer_types
from trtflow.graph.tf32 import truncate_products

_AS_THEY_ARE = (
    "Cast",
    "CastLike",
    "Constant",
    "ConstantOfShape",
    "If",
    "Loop",
    "Scan",
    *SHAPE_ONLY,
)


def rounding_session(path: Path, scratch: Path) -> Session:
    return Session(
        io.save(with_rounding(path), scratch / "rounding.onnx", external=True), optimize=False
    )


def with_rounding(path: Path, *, tf32: bool = False) -> ir.Model:
    model = io.load(path)
    infer_types(model)
    if tf32:
        truncate_products(model)
    for node in list(model.graph.all_nodes()):
        tensors = all(
            isinstance(value.type, ir.TensorType)
            for value in (*node.inputs, *node.outputs)
            if value is not None and value.name
        )
        if tensors and node.op_type not in _AS_THEY_ARE and "dtype" not in node.attributes:
            widen(node)
    _widen_ends(model.graph)
    return model


def _widen_ends(graph: ir.Graph) -> None:
    for value in graph.inputs:
        if value.dtype == ir.DataType.BFLOAT16:
            down = cast(value, value.dtype, f"{value.name}/narrow")
            graph.insert_before(graph[0], down)
            value.replace_all_uses_with(down.outputs[0], replace_graph_outputs=True)
            down.replace_input_with(0, value)
            value.type = ir.TensorType(ir.DataType.FLOAT)
    for index, value in enumerate(graph.outputs):
        if value.dtype == ir.DataType.BFLOAT16:
            graph.append(up := cast(value, ir.DataType.FLOAT, f"{value.name}/narrow"))
            graph.outputs[index] = wide = up.outputs[0]
            value.name, wide.name = wide.name, value.name
