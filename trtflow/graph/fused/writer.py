"""Writing the nodes that replace a fused one, or that go ahead of a node, in the model's own opset."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir


class NoStandardForm(Exception):
    """This use of the operator is left as it is."""


def require(condition: object) -> None:
    if not condition:
        raise NoStandardForm


def rank(value: ir.Value) -> int:
    if value.shape is None:
        raise NoStandardForm
    return len(value.shape)


class Writer:
    """`op.Relu(x)` makes a node. The methods in lower case hide what differs between opsets."""

    def __init__(self, fused: ir.Node, opset: int) -> None:
        self.fused, self.opset = fused, opset
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []

    def __getattr__(self, operator: str) -> Callable[..., ir.Value]:
        return functools.partial(self.node, operator)

    def node(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        name = f"{self.fused.name}/{operator}_{len(self.nodes)}"
        self.nodes.append(ir.node(operator, inputs, attributes, name=name))
        self.nodes[-1].outputs[0].name = name
        return self.nodes[-1].outputs[0]

    def setting(self, name: str, default: Any = None) -> Any:
        """An attribute of the fused node."""
        attribute = self.fused.attributes.get(name)
        return default if attribute is None else attribute.value

    @property
    def dtype(self) -> ir.DataType:
        """The float type that the fused node computes in."""
        for value in (*self.fused.inputs, *self.fused.outputs):
            if value is not None and value.dtype is not None and value.dtype.is_floating_point():
                return value.dtype
        raise NoStandardForm

    @property
    def lowest(self) -> float:
        return float(ml_dtypes.finfo(self.dtype.numpy()).min)

    def constant(self, values: object, dtype: ir.DataType) -> ir.Value:
        name = f"{self.fused.name}/constant_{len(self.constants)}"
        tensor = ir.Tensor(np.asarray(values, dtype.numpy()), dtype, name=name)
        self.constants.append(ir.val(name, dtype, tensor.shape, const_value=tensor))
        return self.constants[-1]

    def number(self, number: float) -> ir.Value:
        return self.constant(number, self.dtype)

    def ints(self, *numbers: int) -> ir.Value:
        return self.constant(numbers, ir.DataType.INT64)

    def integer(self, number: int) -> ir.Value:
        return self.constant(number, ir.DataType.INT64)

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return x if x.dtype == dtype else self.Cast(x, to=int(dtype))

    def plus(self, x: ir.Value, other: ir.Value | None) -> ir.Value:
        return x if other is None else self.Add(x, other)

    def reshape(self, x: ir.Value, *sizes: int) -> ir.Value:
        return self.Reshape(x, self.ints(*sizes))

    def slice(self, x: ir.Value, axis: int, start: int, end: int = 2**31 - 1) -> ir.Value:
        return self.Slice(x, self.ints(start), self.ints(end), self.ints(axis))

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        return self.Gather(self.Shape(x), self.integer(axis))

    def positions(self, count: ir.Value) -> ir.Value:
        return self.Range(self.integer(0), count, self.integer(1))

    def along(self, operator: str, x: ir.Value, axes: list[int], **attributes: int) -> ir.Value:
        """For operators whose axes were an attribute, and are now an input."""
        if self.opset >= (13 if operator in ("ReduceSum", "Unsqueeze") else 18):
            return self.node(operator, x, self.ints(*axes), **attributes)
        return self.node(operator, x, axes=axes, **attributes)
