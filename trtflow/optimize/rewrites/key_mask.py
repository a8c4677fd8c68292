"""An attention mask that is the same for every query, as one row.

transformers spells a padding mask as (query >= 0) and (the key is no padding), which gives each query
a row of its own. The first term always holds. Without it, the sum with the scores broadcasts one row,
and TensorRT-RTX's fused attention reads less.
"""

import onnx_ir as ir

from trtflow.optimize.building import Builder, copy_of
from trtflow.optimize.matching import (
    NoMatch,
    behind,
    either_order,
    made_by,
    operand,
    rank,
    reaches,
    require,
    scalar,
    source,
    weight,
)

ROOTS = ("Add",)


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    require(reaches(y, "Softmax", ()), "no Softmax follows")
    scores, where = operand(node), source(node.inputs[1], "Where")
    require(None not in map(scalar, where.inputs[1:]), "the mask does not choose between numbers")
    require(_has_every_row(scores, y), "the mask may be what gives the scores their rows")
    for rows, keys in either_order(source(behind(operand(where), "Expand", "Cast"), "And")):
        if _always_holds(rows):
            bias = copy_of(op, where, [keys, *where.inputs[1:]])
            return copy_of(op, node, [scores, bias])
    raise NoMatch("the mask may differ between queries")


def _has_every_row(scores: ir.Value, masked: ir.Value) -> bool:
    if scores.shape is None or masked.shape is None or not rank(scores) == rank(masked) == 4:
        return False
    return all(
        size != 1 or whole == 1 for size, whole in zip(scores.shape, masked.shape, strict=True)
    )


def _always_holds(condition: ir.Value) -> bool:
    condition = behind(condition, "Cast")
    if node := made_by(condition, "And"):
        return _always_holds(operand(node, 0)) and _always_holds(operand(node, 1))
    if node := made_by(condition, "GreaterOrEqual"):
        places = made_by(behind(operand(node), "Unsqueeze", "Reshape"), "Range")
        start, _, step = map(scalar, places.inputs) if places else (None, None, None)
        bound = scalar(node.inputs[1])
        return start is not None and bound is not None and start >= bound and step == 1
    if node := made_by(condition, "ConstantOfShape"):
        filling = node.attributes.get_tensor("value")
        return filling is not None and bool(filling.numpy().all())
    return (array := weight(condition)) is not None and array.dtype == bool and bool(array.all())
