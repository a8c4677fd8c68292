"""The sines and cosines of a rotary embedding, behind a product with the identity.

TensorRT-RTX otherwise computes them inside the first layer's rotation, anew for every head and row.
It fuses nothing across a product, so each is then computed once.
"""

import numpy as np
import onnx_ir as ir

from trtflow.graph.nodes import MOVED_INPUTS, is_float
from trtflow.optimize.building import Builder, const, copy_of
from trtflow.optimize.matching import NoMatch, reached, reaches, require

ROOTS = ("Sin", "Cos")
_ON_THE_WAY = (*MOVED_INPUTS, "Cast", "Mul", "Add", "Sub")
_WIDEST_HEAD = 512


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    width = y.shape[-1] if y.shape is not None and len(y.shape) > 1 else None
    if not (is_float(y) and isinstance(width, int) and 1 < width <= _WIDEST_HEAD):
        raise NoMatch("it is not as wide as a head")
    products = (each.outputs[0] for each in reached(y, "MatMul", _ON_THE_WAY, depth=16))
    is_in_scores = any(reaches(each, "Softmax", _ON_THE_WAY) for each in products)
    require(is_in_scores, "it does not scale Q or K")
    return op.MatMul(copy_of(op, node, node.inputs), const(op, np.eye(width)))
