"""The mean of a squeeze-and-excite block, as a pooling window over the whole image.

TensorRT-RTX takes a mean, and the activation before it, in a slow kernel, and then copies the image
for the gate. With a window, the activation stays with its convolution, and nothing is copied.
"""

import math
from typing import cast

import onnx_ir as ir

from trtflow.graph.facts import WEIGHTED
from trtflow.graph.nodes import SHAPE_ONLY, moves
from trtflow.graph.shapes import sizes_from_inputs
from trtflow.optimize.building import Builder
from trtflow.optimize.matching import NoMatch, integers, operand, require

ROOTS = ("ReduceMean", "GlobalAveragePool")
_LARGEST_WINDOW = 128 * 128  # larger ones have not been timed


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    x = operand(node)
    if x.shape is None or len(x.shape) != 4:
        raise NoMatch("it is not a mean over images")
    if node.op_type == "ReduceMean":
        axes = integers(node, "axes", 1) or ()
        require({axis % 4 for axis in axes} == {2, 3}, "it is not over height and width")
    require(any(reader.op_type == "Mul" for reader in x.consumers()), "the image is not gated")
    require(_is_only_weighed(y), "it may be a normalization's, which stays in fp32")
    window = _sizes_in(node).get(str(x.name), [])[2:]
    require(len(window) == 2 and min(window) > 0, "the image's size is not fixed")
    require(math.prod(window) <= _LARGEST_WINDOW, "the image is too large")

    mean = op.AveragePool(x, kernel_shape=window)
    return mean if node.attributes.get_int("keepdims", 1) else op.Flatten(mean)


def _sizes_in(node: ir.Node) -> dict[str, list[int]]:
    """Those of its graph's tensors, inferred once."""
    graph = node.graph
    assert isinstance(graph, ir.Graph)
    if __name__ not in graph.meta:
        graph.meta[__name__] = sizes_from_inputs(ir.Model(graph, ir_version=10))
    return cast(dict[str, list[int]], graph.meta[__name__])


def _is_only_weighed(value: ir.Value) -> bool:
    return all(
        node.op_type in (*WEIGHTED, *SHAPE_ONLY)
        or (moves(node, 0) and all(map(_is_only_weighed, node.outputs)))
        for node in value.consumers()
    )
