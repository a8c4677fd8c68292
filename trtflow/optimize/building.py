"""Writing the nodes of a replacement."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

STANDS_FOR = "trtflow.stands_for"
END = 2**31 - 1
"""For a Slice that goes to the end of its axis."""
Builder = Any
"""onnxscript's, on which `op.Relu(x)` makes a node."""


def const(op: Builder, array: np.ndarray | float) -> ir.Value:
    tensor = ir.tensor(np.asarray(array, np.float32, order="C"))
    return op.initializer(tensor, name="weight")


def ints(op: Builder, *numbers: int) -> ir.Value:
    return op.initializer(ir.tensor(np.array(numbers, np.int64)), name="integers")


def standing_for(value: ir.Value, *nodes: ir.Node) -> ir.Value:
    """Say whose work a new node does. Else, one that computes stands for all that were replaced."""
    producer = value.producer()
    assert producer is not None
    producer.meta[STANDS_FOR] = nodes
    return value


def copy_of(
    op: Builder, node: ir.Node, inputs: Sequence[ir.Value | None], **changed: int
) -> ir.Value:
    return standing_for(op.op(node.op_type, *inputs, **{**node.attributes, **changed}), node)


def sizes(op: Builder, x: ir.Value, start: int, end: int) -> ir.Value:
    """Part of its shape. TensorRT folds this, and any arithmetic on it, where sizes are fixed."""
    return op.Slice(op.Shape(x), ints(op, start), ints(op, end))


def in_blocks(op: Builder, x: ir.Value, channels: int, block: Sequence[int]) -> ir.Value:
    """Images as batch, channel, row of blocks, row in it, column of blocks, column in it."""
    high, wide = block
    rows, columns = (op.Div(sizes(op, x, 2 + i, 3 + i), ints(op, block[i])) for i in range(2))
    shape = op.Concat(ints(op, 0, channels), rows, ints(op, high), columns, ints(op, wide), axis=0)
    return op.Reshape(x, shape)
