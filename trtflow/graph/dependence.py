"""How the values of a graph's inputs reach its outputs, its branches and its decisions."""

from collections.abc import Iterator

import onnx_ir as ir

from trtflow.graph.facts import WEIGHTED
from trtflow.graph.nodes import SHAPE_ONLY, constant, moves, subgraphs, walk

CHOOSERS = ("ArgMax", "ArgMin", "TopK")
COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
ROUNDERS = ("Round", "Floor", "Ceil", "QuantizeLinear")
_READS_NO_VALUE = (*SHAPE_ONLY, "EyeLike", "RandomNormalLike", "RandomUniformLike")
_STEERED = ("If", "NonZero", "NonMaxSuppression", "Unique", "Compress")
_NOTHING: frozenset[str] = frozenset()


class Dependence:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._sources = {value: frozenset([str(value.name)]) for value in graph.inputs}
        self._follow(graph)

    def _follow(self, graph: ir.Graph) -> None:
        for node in graph:
            read = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
            found = _NOTHING.union(*map(self.sources, read))
            for body in subgraphs(node):
                self._sources.update(dict.fromkeys(body.inputs, found))
                self._follow(body)
                found = found.union(*map(self.sources, body.outputs))
            if node.op_type not in _READS_NO_VALUE:
                self._sources.update(dict.fromkeys(node.outputs, found))

    def sources(self, value: ir.Value | None) -> frozenset[str]:
        """The inputs whose values, and not just their shapes, go into this one."""
        return self._sources.get(value, _NOTHING) if value is not None else _NOTHING

    def branches(self) -> dict[str, frozenset[str]]:
        """The If nodes that the inputs' values steer, with those inputs."""
        ifs = (node for node in walk(self._graph) if node.op_type == "If")
        return {str(node.name): found for node in ifs if (found := self.sources(node.inputs[0]))}

    def comparisons(self) -> Iterator[tuple[frozenset[str], float]]:
        """Each constant that something is compared with, and the inputs that this comes from."""
        for node in self._graph.all_nodes():
            if node.op_type in ("Equal", *COMPARISONS):
                for value, other in (node.inputs, node.inputs[::-1]):
                    array = constant(other)
                    if array is not None and array.size == 1 and array.dtype.kind in "iuf":
                        yield self.sources(value), array.item()

    def special_sizes(self) -> list[int]:
        """The whole numbers that a size is compared with, as in `if batch == 16`."""
        sizes = set()
        for node in self._graph.all_nodes():
            if node.op_type in ("Equal", *COMPARISONS) and not any(map(self.sources, node.inputs)):
                for array in map(constant, node.inputs):
                    if array is not None and array.size == 1 and array.dtype.kind in "iu":
                        sizes.add(array.item())
        return sorted(sizes)

    def row_hazard(self) -> str | None:
        """How some values could reach across rows, even if no sample shows it."""
        for node in self._graph.all_nodes():
            if node.op_type == "Loop":
                return f'"{node.name}" is a loop, which one row could end for all'
            if node.op_type in _STEERED and self.sources(node.inputs[0]):
                return f'the values of all rows steer the {node.op_type} "{node.name}"'
            if self._indexes_rows(node):
                return f'an input can make the {node.op_type} "{node.name}" reach another row'
        return None

    def _indexes_rows(self, node: ir.Node) -> bool:
        if not node.op_type.startswith(("Gather", "Scatter")):
            return False
        if node.attributes.get_int("axis", 0) or node.attributes.get_int("batch_dims", 0):
            return False
        if not any(map(self.sources, node.inputs[::2])):  # a table of weights
            return False
        # An index that ArgMax or TopK chose is within its row, whatever the input.
        waiting, seen = [node.inputs[1]], set()
        while waiting:
            value = waiting.pop()
            if value is not None and value not in seen and self.sources(value):
                seen.add(value)
                if (producer := value.producer()) is None:
                    return True
                waiting += producer.inputs if producer.op_type not in CHOOSERS else ()
        return False

    def decisions(self) -> list[ir.Node]:
        """The nodes that turn floats into a choice, which a little rounding can change.

        Thresholds and roundings count only where they show in an output, and are not averaged away.
        """
        shown, found = set(self._graph.outputs), []
        for node in reversed(self._graph):
            shows = not shown.isdisjoint(node.outputs)
            if shows and node.op_type not in (*WEIGHTED, "DequantizeLinear"):
                shown.update(value for value in node.inputs if value is not None)
            varies = any(_is_float(value) and self.sources(value) for value in node.inputs[:2])
            if varies and (node.op_type in CHOOSERS or (shows and _decides(node))):
                found.append(node)
        return found[::-1]

    def labelled_outputs(self) -> list[str]:
        """Float outputs that hold labels or masks, alone or beside other values."""
        labels: set[ir.Value | None] = set()
        for node in self._graph:
            is_cast = node.op_type == "Cast"
            scales = node.op_type in ("Mul", "Add") and not all(map(self.sources, node.inputs))
            passes_on = any(
                value in labels and (is_cast or scales or moves(node, index))
                for index, value in enumerate(node.inputs)
            )
            makes = node.op_type in ("Round", "Floor", "Ceil", "Sign", "OneHot", "Hardmax")
            if passes_on or makes or (is_cast and not _is_float(node.inputs[0])):
                labels.update(node.outputs)
        return [str(value.name) for value in self._graph.outputs if value in labels]


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def _decides(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return not _is_float(node.outputs[0])
    return node.op_type in (*COMPARISONS, *ROUNDERS, "Sign", "NonMaxSuppression")
