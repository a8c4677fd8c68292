"""Seeing every tensor of a graph in one run, without holding them all."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.session import Session
from trtflow.graph.shapes import infer_types

_VALUES = 2**15  # of a tensor, about this many are kept


@dataclass(frozen=True)
class Tap:
    shape: tuple[int, ...]
    values: np.ndarray
    """Every so many of them."""
    peak: float
    is_finite: bool


def prepared(model: ir.Model) -> ir.Model:
    """In an opset that has the taps' operators, and with the types of its results."""
    model = io.at_least_opset(model, 13)
    infer_types(model)
    return model


def float_results(graph: ir.Graph) -> dict[str, ir.Value]:
    """But for fp8 and narrower, on which ONNX Runtime has none of a tap's operators."""
    return {
        str(value.name): value
        for node in graph
        for value in node.outputs
        if isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
        if value.type.dtype.bitwidth > 8
    }


def tap(
    model: ir.Model, names: Collection[str], inputs: Mapping[str, np.ndarray], scratch: Path
) -> tuple[dict[str, np.ndarray], dict[str, Tap]]:
    """The model's outputs, and these tensors. The model, which is `prepared`, is changed."""
    graph, results = model.graph, float_results(model.graph)
    outputs = [str(value.name) for value in graph.outputs]

    def whole(name: str, number: list[int]) -> ir.Value:
        value = ir.val(f"trtflow/{name}", const_value=ir.tensor(np.array(number, np.int64)))
        graph.register_initializer(value)
        return value

    numbers = {"flat": -1, "zero": 0, "one": 1, "two": 2, "most": 2 * _VALUES}
    flat, zero, one, two, most = (whole(name, [number]) for name, number in numbers.items())
    steps: list[ir.Node] = []

    def add(operator: str, *operands: ir.Value, **attributes: int) -> ir.Value:
        steps.append(ir.node(operator, operands, attributes))
        steps[-1].outputs[0].name = f"trtflow/tap{len(graph.outputs)}.{len(steps)}"
        return steps[-1].outputs[0]

    for name in names:
        value = results[name]
        row = add("Reshape", add("Cast", value, to=int(ir.DataType.FLOAT)), flat)
        size = add("Shape", row)
        odd_step = add("Add", add("Mul", add("Div", size, most), two), one)
        seen = [add("Shape", value), add("Slice", row, zero, size, zero, odd_step)]
        magnitudes = add("Abs", row)
        seen += [add(reduce, magnitudes, keepdims=0) for reduce in ("ReduceMax", "ReduceMean")]
        graph.insert_after(value.producer(), steps)  # type: ignore[arg-type]
        graph.outputs.extend(seen)
        steps.clear()
    session = Session(io.save(model, scratch / "tapped.onnx", external=True), optimize=False)
    found = list(session(inputs).values())
    fours = zip(*[iter(found[len(outputs) :])] * 4, strict=True)
    taps = {
        name: Tap(tuple(shape), values, float(peak), bool(np.isfinite(mean)) or not values.size)
        for name, (shape, values, peak, mean) in zip(names, fours, strict=True)
    }
    return dict(zip(outputs, found, strict=False)), taps
