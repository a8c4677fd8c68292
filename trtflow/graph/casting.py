"""Rewriting a graph into a 16-bit type, with a Cast only where two precisions meet."""

import functools
from collections.abc import Collection

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from trtflow.graph.nodes import MOVED_INPUTS, SHAPE_ONLY, cast, floats, is_float, subgraphs

FLOAT = ir.DataType.FLOAT
_TYPE_NAMES = {ir.DataType.FLOAT16: "tensor(float16)", ir.DataType.BFLOAT16: "tensor(bfloat16)"}


def lower(model: ir.Model, dtype: ir.DataType, keep: Collection[ir.Node]) -> None:
    """Move every node but `keep` to `dtype`, if its operator allows."""
    rewrite = _Rewrite(model.opset_imports.get("", 1), dtype, keep)
    graph = model.graph
    declared = floats(graph.outputs)
    rewrite.graph(graph)
    for value in declared:
        if value.dtype != FLOAT:
            outside, name = rewrite.typed(value, FLOAT), value.name
            value.name, outside.name = outside.name, name
            for index, output in enumerate(graph.outputs):
                if output is value:
                    graph.outputs[index] = outside
    passes.RemoveUnusedNodesPass()(model)


def widen(node: ir.Node) -> None:
    """Have a node compute in fp32, between 16-bit inputs and outputs."""
    graph = node.graph
    assert graph is not None
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype in _TYPE_NAMES:
            up = cast(value, FLOAT, f"{node.name}/in{index}")
            graph.insert_before(node, up)
            node.replace_input_with(index, up.outputs[0])
    for value in node.outputs:
        if value.dtype is not None and value.dtype in _TYPE_NAMES:
            down = cast(value, value.dtype, f"{value.name}/wide")
            graph.insert_after(node, down)
            rounded = down.outputs[0]
            value.replace_all_uses_with(rounded, replace_graph_outputs=True)
            down.replace_input_with(0, value)
            value.name, rounded.name = rounded.name, value.name
            value.type = ir.TensorType(FLOAT)


@functools.cache
def _lowerable_inputs(op: str, opset: int, type_name: str) -> tuple[bool, ...] | None:
    """Per input, whether it shares the operator's main type; None if that can't be this type."""
    if not onnx.defs.has(op, opset):
        return None
    schema = onnx.defs.get_schema(op, opset)
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    for parameter in (*schema.outputs, *schema.inputs):
        types = allowed.get(parameter.type_str, [parameter.type_str])
        if "tensor(float)" in types:
            if type_name not in types:
                return None
            # TensorRT wants all of an operator's floats alike, but for those that size its output.
            return tuple(
                type_name in allowed.get(each.type_str, ()) and each.name not in ("roi", "ratio")
                for each in schema.inputs
            )
    return None


class _Rewrite:
    def __init__(self, opset: int, dtype: ir.DataType, keep: Collection[ir.Node]) -> None:
        self.opset, self.low, self.keep = opset, dtype, keep
        self.changed: set[ir.Value] = set()  # were fp32
        self.twins: dict[ir.Value, ir.Value] = {}  # the same value in the other precision

    def graph(self, graph: ir.Graph, frozen: bool = False) -> None:
        for node in list(graph):
            inputs = None if frozen or node in self.keep else self._lowerable(node)
            if node.op_type == "Cast":
                self._cast_node(node, lowered=inputs is not None)
            elif node.op_type not in SHAPE_ONLY:
                self._node(node, inputs, frozen or node.op_type != "If")

    def _floats(self, values: Collection[ir.Value | None]) -> list[ir.Value]:
        return [v for v in values if v is not None and (is_float(v) or v in self.changed)]

    def _lowerable(self, node: ir.Node) -> tuple[bool, ...] | None:
        touched = [value for value in (*node.inputs, *node.outputs) if value is not None]
        if node.domain or not self._floats(touched):
            return None
        if not all(isinstance(value.type, ir.TensorType) for value in touched if value.name):
            return None
        if not self._floats(node.inputs) and node.op_type not in ("Cast", "If", "ConstantOfShape"):
            return None
        if "dtype" in node.attributes:
            return None
        varying = [value for value in self._floats(node.inputs) if value.const_value is None]
        if node.op_type in MOVED_INPUTS and varying and not self.changed & {*varying}:
            return None  # casting just to move values gains nothing
        return _lowerable_inputs(node.op_type, self.opset, _TYPE_NAMES[self.low])

    def _node(self, node: ir.Node, lowerable: tuple[bool, ...] | None, freeze: bool) -> None:
        for index, value in enumerate(node.inputs):
            if self._floats([value]) and value is not None:
                low = lowerable and lowerable[min(index, len(lowerable) - 1)]
                node.replace_input_with(index, self.typed(value, self.low if low else FLOAT))
        for subgraph in subgraphs(node):
            self.graph(subgraph, freeze)
            for index, value in enumerate(subgraph.outputs):
                if self._floats([value]):
                    wanted = FLOAT if lowerable is None else self.low
                    subgraph.outputs[index] = self.typed(value, wanted)
        if lowerable is not None:
            self._mark(node)
            if node.op_type == "ConstantOfShape":
                fill = node.attributes.get_tensor("value") or ir.tensor([0.0])
                node.attributes["value"] = ir.AttrTensor("value", self._tensor(fill))

    def _cast_node(self, node: ir.Node, lowered: bool) -> None:
        source, result = node.inputs[0], node.outputs[0]
        assert source is not None
        if not is_float(result):
            return
        if self._floats([source]) and not result.is_graph_output():
            result.replace_all_uses_with(source)  # its users ask for the precision that they need
        elif lowered and not result.is_graph_output():
            node.attributes["to"] = ir.AttrInt64("to", int(self.low))
            self._mark(node)

    def _mark(self, node: ir.Node) -> None:
        for value in floats(node.outputs):
            value.type = ir.TensorType(self.low)
            self.changed.add(value)

    def _tensor(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.Tensor(tensor.numpy().astype(self.low.numpy()), self.low)

    def typed(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """`value` in `dtype`: itself, a converted weight, or one Cast that all its users share."""
        if value.dtype == dtype:
            return value
        if value not in self.twins:
            name, home, producer = (
                f"{value.name}/{dtype.short_name()}",
                value.graph,
                value.producer(),
            )
            assert home is not None
            if (weight := value.const_value) is not None:
                lazy = ir.LazyTensor(
                    lambda: self._tensor(weight), dtype, ir.Shape(weight.shape.numpy())
                )
                self.twins[value] = ir.val(name, dtype, lazy.shape, const_value=lazy)
                home.register_initializer(self.twins[value])
            else:
                node = cast(value, dtype, name)
                home.insert_after(producer, node) if producer else home.insert_before(home[0], node)
                self.twins[value] = node.outputs[0]
        return self.twins[value]
