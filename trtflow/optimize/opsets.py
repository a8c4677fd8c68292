"""Moving a graph to a later opset, in a form that rewrites still recognize."""

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtflow.graph import io
from trtflow.graph.shapes import infer_types
from trtflow.optimize.matching import is_last_axis, made_by, operand


def upgraded(
    model: ir.Model, opset: int, declared: Mapping[str | None, ir.Shape | None]
) -> ir.Model:
    """Of the shapes, only the `declared` ones are kept: ONNX's converter infers vaguer ones."""
    model = io.at_least_opset(model, opset)
    for _ in range(2):  # the first round gives the ranks that the second needs
        for node in model.graph:
            for value in node.outputs:
                value.shape = declared.get(value.name)
        infer_types(model)
        if not sum(map(_unflatten_softmax, list(model.graph))):
            break
        RemoveUnusedNodesPass()(model)
    return model


def _unflatten_softmax(node: ir.Node) -> bool:
    """From before opset 13, the converter flattens a Softmax's input, even over the last axis."""
    softmax = made_by(node.inputs[0], "Softmax") if node.op_type == "Reshape" else None
    flatten = softmax and made_by(operand(softmax), "Flatten")
    shape = made_by(node.inputs[1], "Shape") if flatten else None
    if not (softmax and flatten and shape) or len(softmax.outputs[0].consumers()) > 1:
        return False
    scores, result = operand(flatten), node.outputs[0]
    over_last = softmax.attributes.get_int("axis", -1) == -1 and is_last_axis(
        flatten.attributes.get_int("axis", 1), scores
    )
    if not over_last or operand(shape) is not scores or result.is_graph_output():
        return False
    softmax.replace_input_with(0, scores)
    result.replace_all_uses_with(softmax.outputs[0])
    result.name, softmax.outputs[0].name = softmax.outputs[0].name, result.name
    return True
