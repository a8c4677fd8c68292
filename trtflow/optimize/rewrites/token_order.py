"""A transformer's tensors as tokens, batch, channels, from its first attention on.

f(x) = f(xᵀ)ᵀ for a node that treats each token alone, and the Transposes between two such nodes
cancel. TensorRT-RTX's attention wants that order, and else transposes twice in every block.
"""

import onnx_ir as ir

from trtflow.optimize.building import END, Builder, copy_of, ints, sizes
from trtflow.optimize.matching import (
    agree,
    behind,
    integers,
    made_by,
    operand,
    rank,
    require,
    source,
)
from trtflow.optimize.tokens import TOKENWISE, is_tokenwise

ROOTS = (*TOKENWISE, "Transpose")
_SWAP = [1, 0, 2]
_OURS = "trtflow.swapped"
_CUT_FROM = "trtflow.cut_from"


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    if node.op_type == "Transpose":
        return _heads(op, node)
    require(is_tokenwise(node), "it mixes tokens")
    follows = any(_OURS in each.meta for each in filter(None, node.inputs))
    heads = _attention_before(node)
    require(follows or heads, "no attention comes before it")

    def swapped(value: ir.Value | None) -> ir.Value | None:
        if value is None or rank(value) != 3:
            return value
        if heads:
            return _joined(op, heads)
        return value.meta.get(_OURS) or op.Transpose(value, perm=_SWAP)

    inner = copy_of(op, node, [swapped(each) for each in node.inputs])
    result = op.Transpose(inner, perm=_SWAP)
    result.meta[_OURS] = inner
    return result


def _joined(op: Builder, heads: ir.Value) -> ir.Value:
    """With batch and heads as one axis on the way, the library sees that nothing has to move."""
    batch, count, tokens, width = (sizes(op, heads, axis, axis + 1) for axis in range(4))
    flat = op.Reshape(heads, op.Concat(op.Mul(batch, count), tokens, width, axis=0), allowzero=1)
    shape = op.Concat(tokens, batch, op.Mul(count, width), axis=0)
    return op.Reshape(op.Transpose(flat, perm=_SWAP), shape, allowzero=1)


def _heads(op: Builder, transpose: ir.Node) -> ir.Value:
    """Cut the heads from the swapped tensor, and let their own Transpose swap them back."""
    reshape, order = source(operand(transpose), "Reshape"), integers(transpose, "perm", 1)
    require(_OURS in operand(reshape).meta and _cuts_channels(reshape), "it does not cut heads")
    require(order, "it reverses the axes")
    rest = op.Slice(reshape.inputs[1], ints(op, 2), ints(op, END))
    heads = op.Reshape(operand(reshape).meta[_OURS], op.Concat(ints(op, 0, 0), rest, axis=0))
    heads.meta[_CUT_FROM] = operand(reshape)
    return op.Transpose(heads, perm=[1 - axis if axis < 2 else axis for axis in order or ()])


def _cuts_channels(reshape: ir.Node) -> bool:
    before, after = operand(reshape), reshape.outputs[0]
    return rank(before) == 3 and rank(after) == 4 and agree(before, after, 2)


def _attention_before(node: ir.Node) -> ir.Value | None:
    """The heads that this product reads, if their attention can read Q, K and V in place."""
    joined = made_by(node.inputs[0], "Reshape") if node.op_type == "MatMul" else None
    transpose = joined and made_by(operand(joined), "Transpose")
    if not (joined and transpose) or integers(transpose, "perm", 1) != [0, 2, 1, 3]:
        return None
    mixed = made_by(behind(operand(transpose), "Reshape"), "MatMul")
    softmax = mixed and made_by(behind(operand(mixed), "Where", "Cast"), "Softmax")
    scores = softmax and made_by(behind(operand(softmax), "Add", "Mul", "Div"), "MatMul")
    if not (mixed and scores):
        return None
    queries, *others = map(
        _product_behind, (operand(scores), operand(scores, 1), operand(mixed, 1))
    )
    if not (queries and all(others)):
        return None
    keeps_tokens = any(agree(each, joined.outputs[0], 2) for each in (queries, operand(joined)))
    return operand(transpose) if keeps_tokens else None


def _product_behind(heads: ir.Value) -> ir.Value | None:
    reshape = made_by(behind(heads, "Transpose"), "Reshape")
    if reshape and _CUT_FROM in reshape.outputs[0].meta:
        return reshape.outputs[0].meta[_CUT_FROM]
    product = reshape and made_by(operand(reshape), "MatMul")
    is_cut = reshape and product and _cuts_channels(reshape) and is_tokenwise(product)
    return product.outputs[0] if is_cut and product else None
