"""Cutting a graph into as few TensorRT parts as its refused nodes allow."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtflow.graph.nodes import subgraphs, walk

_EVERY_SUBGRAPH = ("If", "Loop", "Scan", "SequenceMap")
# Operators whose outputs' sizes depend on the values that they are given.
_DATA_DEPENDENT = ("NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "If")


@dataclass(frozen=True)
class Cut:
    """One part. `nodes` includes copies of the constant nodes that it needs; `own` does not."""

    on_tensorrt: bool
    own: tuple[ir.Node, ...]
    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]


def inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for subgraph in subgraphs(node):
        yield from walk(subgraph, into=_EVERY_SUBGRAPH)


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs take from around it."""
    found = (value for inner in inner_nodes(node) for value in inner.inputs)
    return list(dict.fromkeys(v for v in found if v is not None and v.graph is node.graph))


def cut(graph: ir.Graph, refused: Collection[str], min_size: int = 1) -> list[Cut]:
    """Parts in the order in which they run. Those under `min_size` nodes go to ONNX Runtime."""
    outside = {
        node
        for node in graph
        if any(inner.name in refused for inner in inner_nodes(node))
        or any(
            v.name and not isinstance(v.type, ir.TensorType) for v in (*reads(node), *node.outputs)
        )
    }
    fixed: set[ir.Node] = set()
    for node in graph:
        is_constant = all(v.is_initializer() or v.producer() in fixed for v in reads(node))
        if is_constant and any(value.is_graph_output() for value in node.outputs):
            outside.add(node)  # an engine can't be all constants
        elif is_constant and node not in outside and not node.op_type.startswith("Random"):
            fixed.add(node)
    while True:
        groups = _levels([node for node in graph if node not in fixed], outside)
        small = [nodes for nodes in groups if nodes[0] not in outside and len(nodes) < min_size]
        if not small:
            return [_part(graph, nodes, nodes[0] not in outside, fixed) for nodes in groups]
        outside.update(small[0])  # one at a time: its neighbours may then join


def _levels(nodes: Sequence[ir.Node], outside: Collection[ir.Node]) -> list[list[ir.Node]]:
    """Each node as early as it can run, the backends taking turns: no order has fewer turns."""

    def starting_with(first_outside: bool) -> list[list[ir.Node]]:
        levels: dict[ir.Node | None, int] = {}
        groups = defaultdict(list)
        for node in nodes:
            level = max((levels.get(value.producer(), 0) for value in reads(node)), default=0)
            levels[node] = level + (level % 2 != ((node in outside) != first_outside))
            groups[levels[node]].append(node)
        return [groups[level] for level in sorted(groups)]

    def cost(groups: list[list[ir.Node]]) -> tuple[int, int]:
        return sum(group[0] not in outside for group in groups), len(groups)

    return min(starting_with(False), starting_with(True), key=cost)


def _part(
    graph: ir.Graph, own: Sequence[ir.Node], on_tensorrt: bool, fixed: Collection[ir.Node]
) -> Cut:
    members, waiting = set(own), list(own)
    while waiting:
        for value in reads(waiting.pop()):
            if (producer := value.producer()) and producer in fixed and producer not in members:
                members.add(producer)
                waiting.append(producer)
    nodes = tuple(node for node in graph if node in members)
    taken = (value for node in nodes for value in reads(node))
    inputs = dict.fromkeys(
        v for v in taken if not v.is_initializer() and v.producer() not in members
    )
    inside = {inner for node in nodes for inner in inner_nodes(node)}
    made = (value for node in own for value in node.outputs)
    outputs = tuple(v for v in made if v.is_graph_output() or not inside.issuperset(v.consumers()))
    return Cut(on_tensorrt, tuple(own), nodes, tuple(inputs), outputs)


def prefix(graph: ir.Graph, part: Cut, count: int) -> Cut:
    """The part's first `count` nodes as a part of their own."""
    return _part(graph, part.own[:count], part.on_tensorrt, set(part.nodes) - set(part.own))


def as_model(model: ir.Model, part: Cut) -> ir.Model:
    weights = dict.fromkeys(v for node in part.nodes for v in reads(node) if v.is_initializer())
    view = ir.GraphView(
        part.inputs,
        part.outputs,
        nodes=part.nodes,
        initializers=tuple(weights),
        opset_imports=model.opset_imports,
        name="part",
    )
    return ir.Model(view.clone(), ir_version=model.ir_version)


def after_data_dependent(graph: ir.Graph) -> set[ir.Value]:
    """The values whose shapes may depend on the data."""
    found: set[ir.Value] = set()
    for node in graph:
        if node.op_type in _DATA_DEPENDENT or found & {*reads(node)}:
            found.update(node.outputs)
    return found
