"""A graph with some nodes cut out, to learn what a parser makes of the rest."""

from collections.abc import Collection
from pathlib import Path

import onnx
import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.nodes import why_not_standard
from trtflow.graph.repairs import graphs_in
from trtflow.graph.shapes import infer_types


class Cuttable:
    def __init__(self, path: Path) -> None:
        model = io.read(path)
        infer_types(model)
        self._proto: onnx.ModelProto = ir.to_proto(model)

    def operators(self) -> dict[str, str]:
        """By node name, subgraphs included."""
        graphs = graphs_in(self._proto.graph)
        return {node.name: node.op_type for graph in graphs for node in graph.node}

    @property
    def order(self) -> list[str]:
        return [node.name for node in self._proto.graph.node]

    def namesakes(self) -> dict[str, str]:
        """The nodes that only have a standard operator's name, and why."""
        nodes = (node for graph in graphs_in(self._proto.graph) for node in graph.node)
        return {n.name: why for n in nodes if (why := why_not_standard(n.domain, n.op_type))}

    def without(self, names: Collection[str]) -> bytes:
        """What the cut nodes gave becomes input. Where its rank is unknown, its users go too."""
        model = onnx.ModelProto()
        model.CopyFrom(self._proto)
        graph = model.graph
        types = {info.name: info for info in (*graph.value_info, *graph.output)}
        kept, fed = [], []
        lost: set[str] = set()
        for node in graph.node:
            inner = [
                each
                for attribute in node.attribute
                if attribute.HasField("g")
                for subgraph in graphs_in(attribute.g)
                for each in subgraph.node
            ]
            if not any(each.name in names or lost & {*each.input} for each in (node, *inner)):
                kept.append(node)
                continue
            for name in filter(None, node.output):
                if name in types and types[name].type.tensor_type.HasField("shape"):
                    fed.append(types[name])
                else:
                    lost.add(name)
        used = {name for node in kept for name in node.input}
        made = [name for node in kept for name in node.output if name]
        declared = {info.name for info in graph.output}
        outputs = [name for name in made if name in declared or name not in used]
        cut = onnx.helper.make_graph(
            kept,
            graph.name,
            [*graph.input, *fed],
            [types.get(name, onnx.ValueInfoProto(name=name)) for name in outputs],
        )
        for field in ("node", "input", "output", "value_info"):
            graph.ClearField(field)
        graph.MergeFrom(cut)
        return model.SerializeToString()
