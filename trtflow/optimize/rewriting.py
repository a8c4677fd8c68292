"""Applying rewrites to a graph, and keeping track of which node stands for which."""

import importlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter import MatchResult, pattern

from trtflow.artifacts import Optimization
from trtflow.graph import io
from trtflow.graph.facts import WEIGHTED
from trtflow.graph.nodes import MOVED_INPUTS, SHAPE_ONLY, moves
from trtflow.graph.shapes import infer_types
from trtflow.optimize.building import STANDS_FOR, Builder
from trtflow.optimize.catalog import Rewrite
from trtflow.optimize.matching import NoMatch, operand
from trtflow.optimize.opsets import upgraded
from trtflow.system.errors import TrtflowError

_GLUE = "trtflow.glue"
"""Marks a new node that only moves values, so that it passes no names on to what replaces it."""


def optimize(source: Path, target: Path, rewrites: Sequence[Rewrite]) -> Optimization | None:
    """Writes `target`, unless nothing matches."""
    rewriter = Rewriter(io.load(source))
    for rewrite in rewrites:
        rewriter.apply(rewrite)
    if optimization := rewriter.finish():
        io.save_for_cache(rewriter.model, target)
    return optimization


def _rule(module: ModuleType, root: str) -> pattern.RewriteRule:
    """The pattern is the match's last node; the rewrite follows the graph back from there."""

    def match(op: Any) -> Any:
        return getattr(op, root)(_allow_other_inputs=True, _outputs=["y"])

    def replace(op: Builder, y: ir.Value) -> Any:
        try:
            return module.replace(op, y, y.producer())
        except NoMatch as reason:
            return MatchResult().fail(str(reason))

    return pattern.RewriteRule(match, replace, remove_nodes=False)


class Rewriter:
    """Only the main graph is rewritten, and not the bodies of its branches and loops."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._declared = {v.name: v.shape for node in model.graph for v in node.outputs}
        infer_types(model)
        nodes = list(model.graph.all_nodes())
        self._operators = {str(node.name): node.op_type for node in nodes}
        self._results = {
            str(node.name): str(node.outputs[0].name) for node in nodes if node.outputs
        }
        values = [*model.graph.inputs, *io.initializers(model)]
        values += [value for node in nodes for value in node.outputs]
        self._names = Counter([*self._operators, *(str(value.name) for value in values)])
        self._tensors = {value.name for value in values}
        self._places: Counter[str] = Counter()
        self._origins: dict[str, tuple[str, ...]] = {}

    def apply(self, rewrite: Rewrite) -> None:
        module = importlib.import_module(f"{__package__}.rewrites.{rewrite.name}")
        rules = {root: _rule(module, root) for root in module.ROOTS}
        for node in list(self.model.graph):
            rule = rules.get(node.op_type) if node.graph else None
            if not (rule and (found := rule.try_rewrite(self.model, self.model.graph, node))):
                continue
            if self.model.opset_imports[""] < rewrite.opset:
                self._abandon(found.new_nodes)
                if self._upgrade(rewrite.opset):
                    self.apply(rewrite)
                return
            self._replace(node, found)
            self._places[rewrite.name] += 1
        if self._places[rewrite.name]:
            infer_types(self.model)

    def _abandon(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)

    def _upgrade(self, opset: int) -> bool:
        """Only once a rewrite has matched, since ONNX can't convert every model."""
        try:
            self.model = upgraded(self.model, opset, self._declared)
        except TrtflowError:
            return False
        return True

    def _replace(self, root: ir.Node, found: Any) -> None:
        graph, result = self.model.graph, root.outputs[0]
        for value in found.new_initializers:
            value.name = self._unique(f"{root.name}/{value.name}")
            graph.register_initializer(value)
        for node in found.new_nodes:
            node.name = node.outputs[0].name = self._unique(f"{root.name}/{node.op_type}")
        ir.convenience.replace_nodes_and_values(
            graph, root, [], found.new_nodes, [result], found.new_outputs
        )
        removed = self._remove_unread(root)
        free = {node.name for node in removed}
        own = self._original_names([root])
        everything = self._original_names(n for n in removed if n is root or _GLUE not in n.meta)
        origins = {}
        for node in found.new_nodes:
            if old := node.meta.get(STANDS_FOR):
                if old[0].name in free:
                    node.name = old[0].name
                    free.remove(node.name)
                origins[node.name] = self._original_names(old)
            elif node.op_type in (*MOVED_INPUTS, *SHAPE_ONLY):
                node.meta[_GLUE], origins[node.name] = True, own
            else:
                origins[node.name] = everything
        self._origins |= origins

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else self._unique(f"{name}_{self._names[name]}")

    def _remove_unread(self, root: ir.Node) -> list[ir.Node]:
        """The root, and what only it needed; the earliest first."""
        removed, waiting = [], [root]
        while waiting:
            node = waiting.pop()
            is_read = any(value.uses() or value.is_graph_output() for value in node.outputs)
            if node.graph is self.model.graph and not is_read:
                waiting += node.predecessors()
                self.model.graph.remove(node, safe=True)
                removed.append(node)
        return removed[::-1]

    def _original_names(self, nodes: Iterable[ir.Node]) -> tuple[str, ...]:
        names = (str(node.name) for node in nodes)
        found = (each for name in names for each in self._origins.get(name, (name,)))
        return tuple(name for name in dict.fromkeys(found) if name in self._operators)

    def finish(self) -> Optimization | None:
        if not self._places.total():
            return None
        RemoveUnusedNodesPass()(self.model)
        now = {str(node.name): node.op_type for node in self.model.graph.all_nodes()}
        return Optimization(
            dict(+self._places),
            {name: op for name, op in self._operators.items() if now.get(name) != op},
            {name: own for name, own in self._origins.items() if name in now and own != (name,)},
            {
                str(value.name): original
                for node in self.model.graph
                if node.op_type in WEIGHTED
                for value in (operand(node), node.outputs[0])
                if value.name not in self._tensors and (original := self._original_tensor(value))
            },
        )

    def _original_tensor(self, value: ir.Value) -> str | None:
        while value.name not in self._tensors:
            node = value.producer()
            if node is None or node.op_type == "Concat":
                return None
            if not moves(node, 0):
                origins = self._origins.get(str(node.name))
                return self._results[origins[-1]] if origins else None
            value = operand(node)
        return value.name
