"""A bias on attention scores that is computed from weights alone, as one constant.

Models with relative positions look theirs up in a table. TensorRT-RTX does not fuse an attention
whose bias it would have to compute first.
"""

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from trtflow.graph.nodes import constant, is_float
from trtflow.optimize.building import Builder, const, copy_of
from trtflow.optimize.matching import NoMatch, either_order, made_by, reaches, require

ROOTS = ("Add",)
_MOVES = ("Gather", "Reshape", "Transpose", "Unsqueeze", "Identity")


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    require(is_float(y) and reaches(y, "Softmax", ("Add", "Reshape")), "no Softmax follows")
    for scores, bias in either_order(node):
        if made_by(bias, *_MOVES[:-1]) and (array := _computed(bias)) is not None:
            return copy_of(op, node, [scores, const(op, array)])
    raise NoMatch("its bias is not computed from weights alone")


def _computed(value: ir.Value | None) -> np.ndarray | None:
    if not (node := made_by(value, *_MOVES)):
        return constant(value)
    operands = {str(each.name): _computed(each) for each in filter(None, node.inputs)}
    if any(array is None for array in operands.values()):
        return None
    assert node.graph is not None
    evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=node.graph.opset_imports)
    (result,) = evaluator.run(None, operands)
    return np.asarray(result)
