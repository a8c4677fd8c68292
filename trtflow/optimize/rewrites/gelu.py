"""GELU, however it is spelled, as one Gelu node in its tanh form.

x Φ(x) ≈ x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2, to within 0.0005. fp16 rounds by as much where
the two differ most. A spelling is known by its values, since exporters order the factors in many ways.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from trtflow.graph.nodes import is_float
from trtflow.optimize.building import Builder
from trtflow.optimize.matching import NoMatch, made_by, operand, require, scalar

ROOTS = ("Gelu", "Mul", "Div", "Add")
_erf = np.vectorize(math.erf)
_STEPS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Erf": _erf,
    "Tanh": np.tanh,
}
_POINTS = np.concatenate([np.linspace(-8, 8, 65), [-1000, 1000]])
_EXACT = _POINTS * (1 + _erf(_POINTS / math.sqrt(2))) / 2
_DEEPEST = 10


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    require(is_float(y), "it is not in fp32")
    if node.op_type == "Gelu":
        require(node.attributes.get_string("approximate") != "tanh", "it has that form already")
        return op.Gelu(operand(node), approximate="tanh")
    nearby = list(_behind(y, 4))
    require(any(made_by(value, "Erf", "Tanh") for value in nearby), "there is no Erf or Tanh")
    for x in nearby:
        with np.errstate(all="ignore"):
            found = _values(y, x, _DEEPEST)
        if found is not None and np.allclose(found, _EXACT, rtol=1e-6, atol=5e-4):
            return op.Gelu(x, approximate="tanh")
    raise NoMatch("it is another function")


def _behind(value: ir.Value | None, depth: int) -> Iterator[ir.Value]:
    node = made_by(value, *_STEPS)
    for each in filter(None, node.inputs) if node and depth else ():
        yield each
        yield from _behind(each, depth - 1)


def _values(value: ir.Value | None, x: ir.Value, depth: int) -> np.ndarray | None:
    """What it is when `x` is `_POINTS`; None if it depends on anything else."""
    if value is x:
        return _POINTS
    if (number := scalar(value)) is not None:
        return np.array(number)
    if not depth or not (node := made_by(value, *_STEPS)):
        return None
    operands = [_values(each, x, depth - 1) for each in node.inputs]
    return None if any(each is None for each in operands) else _STEPS[node.op_type](*operands)
