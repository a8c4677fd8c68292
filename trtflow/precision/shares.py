"""What share of a graph's weights and arithmetic is in each precision."""

import math
from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from trtflow.artifacts import Shape
from trtflow.config.precisions import PRECISIONS
from trtflow.graph import io
from trtflow.graph.facts import Seen
from trtflow.graph.nodes import MOVED_INPUTS, SHAPE_ONLY

_NAMES = {ir.DataType[row.onnx_type]: row.name for row in PRECISIONS.values()}


def operations(model: ir.Model, seen: Mapping[str, Seen]) -> dict[str, int]:
    """Per node name, multiply-adds for products and one operation an element for the rest."""

    def shape(value: ir.Value | None) -> Shape:
        if value is not None and value.name in seen:
            return seen[str(value.name)].shape
        dims = value.shape or () if value is not None else ()
        return tuple(dim if isinstance(dim, int) else 1 for dim in dims)

    counts = {}
    for node in model.graph.all_nodes():
        op = node.op_type
        if op in (*MOVED_INPUTS, *SHAPE_ONLY, "Cast", "If", "Loop", "Scan") or not node.inputs:
            continue
        first, result = shape(node.inputs[0]), math.prod(shape(node.outputs[0]))
        if op in ("Conv", "ConvTranspose"):
            count = (result if op == "Conv" else math.prod(first)) * math.prod(
                shape(node.inputs[1])[1:]
            )
        elif op in ("MatMul", "Gemm") and first:
            count = result * first[0 if node.attributes.get_int("transA", 0) else -1]
        elif op in ("LSTM", "GRU", "RNN"):
            count = math.prod(first[:2]) * sum(math.prod(shape(w)) for w in node.inputs[1:3])
        else:
            count = max(result, math.prod(first))
        counts[str(node.name)] = count
    return counts


def weight_shares(model: ir.Model) -> dict[str, float]:
    sizes: Counter[str] = Counter()
    for value in io.initializers(model):
        if (tensor := value.const_value) is not None and tensor.dtype in _NAMES:
            stored = [
                user.outputs[0].dtype
                for user in value.consumers()
                if user.op_type == "QuantizeLinear" and user.inputs[0] is value
            ]
            sizes[_NAMES[next(filter(None, stored), tensor.dtype)]] += tensor.size
    return _shares(sizes)


def arithmetic_shares(model: ir.Model, counts: Mapping[str, int]) -> dict[str, float]:
    sizes: Counter[str] = Counter()
    for node in model.graph.all_nodes():
        if node.name in counts and (precision := precision_of(node)):
            sizes[precision] += counts[str(node.name)]
    return _shares(sizes)


def precision_of(node: ir.Node) -> str | None:
    producers = [value.producer() if value is not None else None for value in node.inputs[:2]]
    if node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm") and all(
        producer and producer.op_type == "DequantizeLinear" for producer in producers
    ):
        node = producers[1] or node
    dtypes = (value.dtype for value in node.inputs if value is not None)
    return next((_NAMES[dtype] for dtype in dtypes if dtype in _NAMES), None)


def _shares(sizes: Counter[str]) -> dict[str, float]:
    return {name: round(size / sizes.total(), 6) for name, size in sizes.most_common() if size}
