"""Small questions about nodes and values that several passes ask."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

# Operators that move or select values without computing new ones, by the inputs that they move.
_MOVES_FIRST = (
    "Identity Reshape Transpose Squeeze Unsqueeze Flatten Expand Tile Slice Split Gather "
    "GatherElements GatherND DepthToSpace SpaceToDepth Trilu Dropout Compress Pad"
)
MOVED_INPUTS = dict.fromkeys(_MOVES_FIRST.split(), slice(0, 1)) | {
    "Concat": slice(None),
    "Where": slice(1, 3),
    "ScatterND": slice(0, 3, 2),
}
SHAPE_ONLY = ("Shape", "Size")


def moves(node: ir.Node, index: int) -> bool:
    """Whether the values of input `index` come out of the node unchanged."""
    return index in range(len(node.inputs))[MOVED_INPUTS.get(node.op_type, slice(0))]


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = value.const_value if value is not None else None
    if tensor is None or isinstance(tensor, ir.ExternalTensor):
        return None
    return tensor.numpy()


def dim_name(dim: int | ir.SymbolicDim) -> str | None:
    return None if isinstance(dim, int) else dim.value or None


def floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None and is_float(value)]


def is_float(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT and isinstance(value.type, ir.TensorType)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()


def read_by(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its branches and bodies read from outside."""
    inner = [each for body in subgraphs(node) for each in body.all_nodes()]
    values = (value for each in (node, *inner) for value in each.inputs if value is not None)
    return [value for value in values if value.name and value.graph is node.graph]


def leading_to(graph: ir.Graph, outputs: Collection[str]) -> set[ir.Node]:
    """The nodes that these outputs are computed from."""
    needed, found = {value for value in graph.outputs if value.name in outputs}, set()
    for node in reversed(graph):
        if needed.intersection(node.outputs):
            found.add(node)
            needed.update(read_by(node))
    return found


def walk(graph: ir.Graph, *, into: tuple[str, ...] = ("If",)) -> Iterator[ir.Node]:
    """Nodes in order, with those inside the given operators ahead of their owner."""
    for node in list(graph):
        if node.op_type in into:
            for subgraph in subgraphs(node):
                yield from walk(subgraph, into=into)
        yield node


def cast(value: ir.Value, dtype: ir.DataType, name: str) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(dtype)}, name=f"{name}/Cast")
    output = node.outputs[0]
    output.name, output.dtype, output.shape = name, dtype, value.shape
    return node


def lift(
    value: ir.Value,
    home: ir.Graph,
    owners: Mapping[ir.Graph, ir.Node],
    unreached: ir.TensorProtocol,
) -> ir.Value:
    """Pass a value out of the If branches around it; the other branches give `unreached`."""
    value.dtype = unreached.dtype
    while home in owners:
        owner = owners[home]
        for branch in subgraphs(owner):
            if branch is home:
                branch.outputs.append(value)
            else:
                filler = ir.node("Constant", [], {"value": unreached})
                filler.outputs[0].dtype = unreached.dtype
                branch.append(filler)
                branch.outputs.append(filler.outputs[0])
        owner.resize_outputs(len(owner.outputs) + 1)
        value = owner.outputs[-1]
        value.dtype = unreached.dtype
        assert owner.graph is not None
        home = owner.graph
    return value


def why_not_standard(domain: str, operator: str) -> str | None:
    """Why a node of ONNX Runtime's is not the standard one that TensorRT would take it for."""
    if domain == "com.microsoft.nchwc":
        return "ONNX Runtime saved it for one kind of CPU. Give the model from before, or save it at ORT_ENABLE_EXTENDED"
    if domain == "com.microsoft" and operator in ("Attention", "RotaryEmbedding", "Pad", "Unique"):
        return "it is ONNX Runtime's operator, and not the standard one of that name"
    return None
