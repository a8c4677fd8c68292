"""Which branches of its If nodes a model takes on given inputs."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from trtflow.graph import io
from trtflow.graph.nodes import lift, subgraphs, walk
from trtflow.graph.session import Session

SIDES = ("else", "then")


class Conditions:
    """The model cut down to the conditions of the named If nodes."""

    def __init__(self, path: Path, names: Collection[str], scratch: Path) -> None:
        model = io.load(path)
        graph = model.graph
        ifs = [node for node in walk(graph) if node.name in names]
        owners = {body: node for node in walk(graph) for body in subgraphs(node)}
        graph.outputs.clear()
        for node in ifs:
            assert node.graph is not None
            tap = ir.node("Cast", [node.inputs[0]], {"to": int(ir.DataType.INT32)})
            node.graph.insert_before(node, tap)
            unreached = ir.tensor(np.array(-1, np.int32))
            graph.outputs.append(lift(tap.outputs[0], node.graph, owners, unreached))
        passes.RemoveUnusedNodesPass()(model)
        self._names = [str(node.name) for node in ifs]
        self._session = Session(io.save(model, scratch / "branches.onnx", external=True))

    def taken(self, inputs: Mapping[str, np.ndarray]) -> set[tuple[str, str]]:
        """Each If that is reached, with its side."""
        conditions = zip(self._names, self._session(inputs).values(), strict=True)
        return {(name, SIDES[value.item()]) for name, value in conditions if value.item() >= 0}
