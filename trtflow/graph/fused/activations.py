"""Activations, alone or behind a bias, a product or a convolution."""

import math

import onnx_ir as ir

from trtflow.graph.fused.writer import Writer, rank, require

_PARAMETERS: dict[str, tuple[str, ...]] = {
    "Selu": ("alpha", "gamma"),
    "HardSigmoid": ("alpha", "beta"),
}
_PARAMETERS |= dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",))
_PARAMETERS |= dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"), ())


def gelu(op: Writer, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    x = op.plus(x, bias)
    curve = op.Erf(op.Div(x, op.number(math.sqrt(2))))
    return op.Mul(op.Mul(x, op.Add(curve, op.number(1))), op.number(0.5))


def fast_gelu(op: Writer, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    """x (a + b x x) has the value of a x + b x^3, and no cube to overflow."""
    x, scale = op.plus(x, bias), math.sqrt(2 / math.pi)
    factor = op.Add(op.Mul(op.Mul(x, op.number(0.044715 * scale)), x), op.number(scale))
    curve = op.Tanh(op.Mul(x, factor))
    return op.Mul(op.Mul(x, op.Add(curve, op.number(1))), op.number(0.5))


def quick_gelu(op: Writer, x: ir.Value) -> ir.Value:
    alpha = op.setting("alpha", 1.702)
    return op.Mul(x, op.Sigmoid(x if alpha == 1 else op.Mul(x, op.number(alpha))))


def matmul(op: Writer, a: ir.Value, b: ir.Value) -> ir.Value:
    def operand(x: ir.Value, side: str) -> ir.Value:
        swaps, moves_batch = op.setting(f"trans{side}"), op.setting(f"transBatch{side}")
        if not (swaps or moves_batch) or rank(x) < 2:
            return x
        order = list(range(rank(x)))
        if moves_batch:  # the rows come first, and the batch after them
            order = [*order[1:-1], 0, order[-1]]
        if swaps:
            order = [*order[:-2], order[-1], order[-2]]
        return op.Transpose(x, perm=order)

    product, alpha = op.MatMul(operand(a, "A"), operand(b, "B")), op.setting("alpha", 1)
    return product if alpha == 1 else op.Mul(product, op.number(alpha))


def gemm(op: Writer, *inputs: ir.Value) -> ir.Value:
    product, name = op.Gemm(*inputs, **_own_settings(op)), op.setting("activation")
    require(name in _PARAMETERS)
    given = {each: op.setting(f"activation_{each}") for each in _PARAMETERS[name]}
    return op.node(name, product, **{k: v for k, v in given.items() if v is not None})


def conv(
    op: Writer,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    residual: ir.Value | None = None,
) -> ir.Value:
    inputs = (x, weight) if bias is None else (x, weight, bias)
    result = op.plus(op.Conv(*inputs, **_own_settings(op)), residual)
    name, values = op.setting("activation"), op.setting("activation_params", ())
    if name == "Clip":
        return op.Clip(result, *map(op.number, values))
    if not name:
        return result
    require(name in _PARAMETERS)
    return op.node(name, result, **dict(zip(_PARAMETERS[name], values, strict=False)))


def _own_settings(op: Writer) -> dict[str, ir.Attr]:
    attributes = op.fused.attributes.items()
    return {name: each for name, each in attributes if not name.startswith("activation")}
