"""How much error each node's rounding causes, measured on the CPU with no build.

One graph serves every question: in it, each node rounds or not by a switch that is an input.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.config.precisions import precision_named
from trtflow.graph import io
from trtflow.graph.nodes import MOVED_INPUTS, SHAPE_ONLY, constant, floats
from trtflow.graph.session import Session
from trtflow.graph.shapes import infer_types
from trtflow.precision import policy, quantize


class MixedPrecisionModel:
    """A model that is called with the names of the nodes that should round.

    `nodes` holds those that can, with their operators: `only`, or else all that compute but `kept`.
    """

    def __init__(
        self,
        path: Path,
        scratch: Path,
        precision: str,
        kept: Collection[str],
        only: Collection[str],
        peaks: Mapping[str, float],
    ) -> None:
        model = io.load(path)
        infer_types(model)
        self._precision = precision_named(precision)
        policy.keep_in_fp32(model, None, narrow=self._precision.can_overflow)  # fits the masks
        if self._precision.opset:
            model = io.at_least_opset(model, 19)  # whose Cast has every type
            infer_types(model)
        self._graph = model.graph
        chosen = [
            n
            for n in model.graph
            if (n.name in only if only else _rounds(n) and n.name not in kept)
        ]
        self.nodes = {str(node.name): node.op_type for node in chosen}
        activations = {
            node: peaks.get(str(node.inputs[0] and node.inputs[0].name), 1.0) for node in chosen
        }
        for index, node in enumerate(chosen):
            switch = ir.val(f"trtflow/switch{index}", ir.DataType.BOOL, [])
            model.graph.inputs.append(switch)
            self._wire(node, switch, activations[node])
        model.opset_imports[""] = max(model.opset_imports[""], 9)
        self._session = Session(
            io.save(model, scratch / "switched.onnx", external=True), optimize=False
        )

    def __call__(
        self, inputs: Mapping[str, np.ndarray], low: Collection[str]
    ) -> dict[str, np.ndarray]:
        switches = {
            f"trtflow/switch{i}": np.array(name in low) for i, name in enumerate(self.nodes)
        }
        return self._session({**inputs, **switches})

    def _wire(self, node: ir.Node, switch: ir.Value, peak: float) -> None:
        is_quantized = self._precision.is_quantized
        # Rounding the rows that are taken from a table is the same as rounding all of it.
        operands = () if node.op_type == "Gather" else node.inputs[: 2 if is_quantized else None]
        for index, value in enumerate(operands):
            if value is not None and floats([value]) and not (node.op_type == "Resize" and index):
                steps = self._switched(value, switch, self._scale(node, value, peak))
                self._graph.insert_before(node, steps)
                node.replace_input_with(index, steps[-1].outputs[0])
        for value in floats(node.outputs) if not is_quantized else ():
            users, steps = list(value.uses()), self._switched(value, switch, None)
            self._graph.insert_after(node, steps)
            result = steps[-1].outputs[0]
            for user, index in users:
                user.replace_input_with(index, result)
            for index, output in enumerate(self._graph.outputs):
                if output is value:
                    self._graph.outputs[index] = result
                    value.name, result.name = result.name, value.name

    def _scale(self, node: ir.Node, value: ir.Value, peak: float) -> np.ndarray | None:
        if self._precision.largest is None:
            return None
        peaks = np.array(peak)
        if (weight := constant(value)) is not None:
            channels = quantize.channel_axis(node, weight.ndim)
            peaks = np.abs(weight).max(
                tuple(a for a in range(weight.ndim) if a != channels), keepdims=True
            )
        return np.asarray(np.maximum(peaks, 1e-12) / self._precision.largest, np.float32)

    def _switched(
        self, value: ir.Value, switch: ir.Value, scale: np.ndarray | None
    ) -> list[ir.Node]:
        """An If, so that a node that is switched off costs next to nothing."""
        steps: list[ir.Node] = []

        def add(op: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
            steps.append(ir.node(op, inputs, attributes, name=self._name()))  # type: ignore[arg-type]
            steps[-1].outputs[0].name = self._name()
            return steps[-1].outputs[0]

        def number(array: np.ndarray | float) -> ir.Value:
            return add("Constant", value=ir.tensor(np.asarray(array, np.float32)))

        def branch(result: ir.Value) -> ir.Graph:
            result.dtype = ir.DataType.FLOAT
            nodes = list(steps)
            steps.clear()
            return ir.Graph([], [result], nodes=nodes, name=self._name())

        rounded = value if scale is None else add("Div", value, number(scale))
        if self._precision.is_integer and (largest := self._precision.largest):
            rounded = add("Round", add("Clip", rounded, number(-largest - 1), number(largest)))
        else:
            narrow = add("Cast", rounded, to=int(ir.DataType[self._precision.onnx_type]))
            rounded = add("Cast", narrow, to=int(ir.DataType.FLOAT))
        low = branch(rounded if scale is None else add("Mul", rounded, number(scale)))
        same = branch(add("Identity", value))
        add("If", switch, then_branch=low, else_branch=same).dtype = ir.DataType.FLOAT
        return steps

    _names = 0

    def _name(self) -> str:
        self._names += 1
        return f"trtflow/rounding{self._names}"


def _rounds(node: ir.Node) -> bool:
    if node.op_type in MOVED_INPUTS:
        return bool(floats(node.outputs)) and constant(node.inputs[0]) is not None
    return bool(floats(node.outputs) and floats(node.inputs)) and node.op_type not in (
        *SHAPE_ONLY,
        "Cast",
        "If",
    )
