"""Taking the first or the last token ahead of the layers that treat each token alone.

f(x)[:, 0] = f(x[:, :1])[:, 0] for such an f. A classifier reads one token, so most of its last block
is then computed for that one only.
"""

import onnx_ir as ir

from trtflow.optimize.building import END, Builder, copy_of, ints
from trtflow.optimize.matching import operand, rank, require, weight
from trtflow.optimize.tokens import is_tokenwise

ROOTS = ("Gather",)


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    tokens, index = operand(node), weight(node.inputs[1])
    require(rank(tokens) == 3 and node.attributes.get_int("axis") in (1, -2), "it takes no token")
    # These two are also right for an operand that is broadcast along the tokens.
    require(index is not None and index.size == 1 and index.item() in (0, -1), "it takes others")
    assert index is not None
    layers = _read_only_by(node)
    require(any(each.op_type == "MatMul" for each in layers), "there is no product to shorten")

    bounds = (0, 1) if index.item() == 0 else (-1, END)
    short: dict[ir.Value | None, ir.Value] = {}

    def shortened(value: ir.Value | None) -> ir.Value | None:
        if value not in short and rank(value) == 3:
            short[value] = op.Slice(value, *(ints(op, each) for each in (*bounds, 1)))
        return short.get(value, value)

    for layer in layers:
        short[layer.outputs[0]] = copy_of(op, layer, [shortened(each) for each in layer.inputs])
    return copy_of(op, node, [short[tokens], node.inputs[1]])


def _read_only_by(last: ir.Node) -> list[ir.Node]:
    """In order, the nodes that treat each token alone, and whose results go nowhere but there."""
    assert last.graph is not None
    found = {last: None}
    for node in reversed(last.graph):
        result = node.outputs[0]
        users = result.consumers()
        is_inside = users and all(user in found for user in users) and not result.is_graph_output()
        if is_inside and is_tokenwise(node):
            found[node] = None
    return list(found)[:0:-1]
