"""What rewrites ask of the graph around a match."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtflow.graph.nodes import constant, dim_name

Operand = ir.Value | None


class NoMatch(Exception):
    """Why a rewrite does not apply. It must be raised before the replacement's first node is made."""


def require(condition: object, why_not: str) -> None:
    if not condition:
        raise NoMatch(why_not)


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def made_by(value: Operand, *operators: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node and node.op_type in operators and not node.domain else None


def behind(value: ir.Value, *operators: str) -> ir.Value:
    """What these operators were applied to. Of a Where, that is its last operand."""
    while node := made_by(value, *operators):
        value = operand(node, 2 if node.op_type == "Where" else 0)
    return value


def source(value: Operand, *operators: str) -> ir.Node:
    """As `made_by`, for a node that the match needs."""
    if node := made_by(value, *operators):
        return node
    raise NoMatch(f"an operand does not come from {' or '.join(operators)}")


def is_private(value: ir.Value) -> bool:
    """Whether one node alone reads it, so that it need not be computed once that is replaced."""
    return len(value.consumers()) == 1 and not value.is_graph_output()


def weight(value: Operand) -> np.ndarray | None:
    """A constant, also behind the Identity or Transpose that exporters leave."""
    if node := made_by(value, "Identity", "Transpose"):
        array = weight(node.inputs[0])
        if array is None or node.op_type == "Identity":
            return array
        return array.transpose(node.attributes.get_ints("perm"))
    return constant(value)


def scalar(value: Operand) -> float | None:
    """A constant that broadcasts to any tensor and leaves its shape as it is."""
    array = weight(value)
    return float(array.item()) if array is not None and array.shape in ((), (1,)) else None


def integers(node: ir.Node, name: str, index: int) -> list[int] | None:
    """What is an attribute in early opsets, and a constant input in later ones."""
    if name in node.attributes:
        return list(node.attributes[name].as_ints())
    array = weight(node.inputs[index]) if index < len(node.inputs) else None
    return None if array is None else array.reshape(-1).tolist()


def rank(value: Operand) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def agree(first: ir.Value, second: ir.Value, axes: int) -> bool:
    """Whether their first sizes are known to be equal, as numbers or by their names."""
    if first.shape is None or second.shape is None:
        return False
    sizes = first.shape[:axes]
    are_known = all(isinstance(size, int) or dim_name(size) for size in sizes)
    return are_known and sizes == second.shape[:axes]


def is_last_axis(axis: int, value: ir.Value) -> bool:
    return axis == -1 or axis + 1 == rank(value)


def either_order(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    yield operand(node, 0), operand(node, 1)
    yield operand(node, 1), operand(node, 0)


def _require_unshared(weights: ir.Value) -> None:
    """Else a model whose layers share their weights would get a copy for each."""
    require(len(weights.consumers()) == 1, "other layers share its weights")
    if alias := weights.producer():
        _require_unshared(operand(alias))


def _is_fp32(array: np.ndarray | None) -> bool:
    return array is not None and array.dtype == np.float32 and array.size > 0


@dataclass(frozen=True)
class Linear:
    """`x @ matrix + bias`, spelled as a Gemm, or as a MatMul with or without an Add."""

    x: ir.Value
    matrix: np.ndarray
    bias: np.ndarray
    nodes: tuple[ir.Node, ...]


def linear(value: ir.Value) -> Linear:
    """The fully connected layer that gives this value."""
    node = source(value, "Add", "MatMul", "Gemm")
    if node.op_type == "Add":
        for product, added in either_order(node):
            bias = weight(added)
            if bias is not None and made_by(product, "MatMul") and is_private(product):
                plain = linear(product)
                require(bias.shape == plain.bias.shape, "what is added is not a bias")
                return Linear(plain.x, plain.matrix, bias, (*plain.nodes, node))
        raise NoMatch("the Add is not a product's bias")
    matrix, attributes = weight(node.inputs[1]), node.attributes
    if matrix is None or matrix.ndim != 2 or not _is_fp32(matrix):
        raise NoMatch("the second operand is not an fp32 matrix of weights")
    _require_unshared(operand(node, 1))
    scales = {attributes.get_float("alpha", 1.0), attributes.get_float("beta", 1.0)}
    require(scales == {1.0} and not attributes.get_int("transA"), "the Gemm scales or transposes")
    matrix = matrix.T if attributes.get_int("transB") else matrix
    return Linear(operand(node), matrix, _bias(node, matrix.shape[1]), (node,))


def _bias(node: ir.Node, channels: int) -> np.ndarray:
    if len(node.inputs) < 3 or node.inputs[2] is None:
        return np.zeros(channels, np.float32)
    bias = weight(node.inputs[2])
    if bias is None or bias.shape != (channels,):
        raise NoMatch("the bias is not one constant for each channel")
    return bias


@dataclass(frozen=True)
class Convolution:
    """One over images, with constant weights and no dilation. `pads` is top, left, bottom, right."""

    x: ir.Value
    filters: np.ndarray
    bias: np.ndarray
    strides: tuple[int, ...]
    pads: tuple[int, ...]
    groups: int
    node: ir.Node

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.filters.shape[2:]

    @property
    def channels(self) -> int:
        """Those of its input."""
        return int(self.filters.shape[1]) * self.groups


def convolution(value: ir.Value) -> Convolution:
    node = source(value, "Conv")
    filters, attributes = weight(node.inputs[1]), node.attributes
    if filters is None or filters.ndim != 4 or not _is_fp32(filters):
        raise NoMatch("it is not a 2-D convolution with fp32 weights")
    _require_unshared(operand(node, 1))
    require(set(attributes.get_ints("dilations", [1])) == {1}, "it is dilated")
    mode = attributes.get_string("auto_pad", "NOTSET")
    require(mode in ("NOTSET", "VALID"), "its padding depends on the image's size")
    return Convolution(
        operand(node),
        filters,
        _bias(node, len(filters)),
        tuple(attributes.get_ints("strides", (1, 1))),
        tuple(attributes.get_ints("pads", (0, 0, 0, 0))),
        attributes.get_int("group", 1),
        node,
    )


def reached(
    value: ir.Value, operator: str, through: Collection[str], depth: int = 8
) -> Iterator[ir.Node]:
    """The nodes of such an operator that it flows into, with only these on the way."""
    for node in value.consumers() if depth else ():
        if node.op_type == operator:
            yield node
        elif node.op_type in through:
            for each in node.outputs:
                yield from reached(each, operator, through, depth - 1)


def reaches(value: ir.Value, operator: str, through: Collection[str], depth: int = 8) -> bool:
    return next(reached(value, operator, through, depth), None) is not None
