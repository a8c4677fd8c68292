"""Parts of a graph as models of their own, to find the node at which a library goes wrong."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.dependence import Dependence
from trtflow.graph.nodes import read_by
from trtflow.graph.rounding import rounding_session
from trtflow.graph.shapes import infer_types

Arrays = Mapping[str, np.ndarray]


class Excerpts:
    """`nodes` are those that compute on the inputs' values, in order."""

    def __init__(self, path: Path) -> None:
        self._model = io.load(path)
        infer_types(self._model)
        self._dependence = Dependence(self._model.graph)
        self.nodes = [node for node in self._model.graph if any(map(self._varies, node.outputs))]

    def _varies(self, value: ir.Value) -> bool:
        return bool(self._dependence.sources(value))

    def first(self, count: int, path: Path) -> list[str]:
        """Write the graph up to that many nodes, with all that the rest reads of them as outputs.

        Gives the names of its inputs.
        """
        graph, read_later = self._model.graph, set(self._model.graph.outputs)
        for node in self.nodes[count:]:
            read_later.update(read_by(node))
        outputs = [
            value
            for node in self.nodes[:count]
            for value in node.outputs
            if value in read_later and isinstance(value.type, ir.TensorType)
        ]
        part = ir.convenience.extract(graph, graph.inputs, outputs or self.nodes[count - 1].outputs)
        for value in [
            value for value in part.inputs if not (value.uses() or value.is_graph_output())
        ]:
            part.inputs.remove(value)
        self._save(part, path)
        return [str(value.name) for value in part.inputs]

    def around(
        self, last: ir.Node, count: int, inputs: Arrays, path: Path, scratch: Path
    ) -> Arrays:
        """Write that node with the nearest of those before it, at the shapes of this call.

        Gives the values that go into them.
        """
        chosen = [last]
        while len(chosen) < count:
            makers = {value.producer() for node in chosen for value in read_by(node)}
            if not (
                before := [node for node in self.nodes if node in makers and node not in chosen]
            ):
                break
            chosen.append(before[-1])
        made = {value for node in chosen for value in node.outputs}
        read = dict.fromkeys(value for node in chosen for value in read_by(node))
        cut = [value for value in read if value not in made and not value.is_initializer()]
        values = self._values_of(cut, inputs, scratch)
        outputs = [value for value in last.outputs if value.uses() or value.is_graph_output()]
        part = ir.convenience.extract(self._model.graph, cut, outputs)
        for old, value in zip(cut, list(part.inputs), strict=True):
            array = values[str(value.name)]
            value.shape = ir.Shape(array.shape)
            if not self._varies(old):  # a size, say, which is a constant at these shapes
                part.inputs.remove(value)
                value.const_value = ir.tensor(array, name=value.name)
                part.register_initializer(value)
        for value in (value for node in part for value in node.outputs):
            value.shape = None
        self._save(part, path)
        return {str(value.name): values[str(value.name)] for value in part.inputs}

    def _values_of(self, wanted: list[ir.Value], inputs: Arrays, scratch: Path) -> Arrays:
        graph = self._model.graph
        if not (inner := [value for value in wanted if not value.is_graph_input()]):
            return inputs
        path = self._save(ir.convenience.extract(graph, graph.inputs, inner), scratch / "cut.onnx")
        found = rounding_session(path, scratch)(inputs)
        return {**inputs} | {
            str(value.name): found[str(value.name)].astype(value.dtype.numpy())
            for value in inner
            if value.dtype
        }

    def _save(self, graph: ir.Graph, path: Path) -> Path:
        model = ir.Model(graph, ir_version=self._model.ir_version)
        infer_types(model)
        return io.save(model, path)
