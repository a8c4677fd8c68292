"""Layer normalization, alone or behind a residual or a sum of embeddings."""

import onnx_ir as ir

from trtflow.graph.fused.writer import Writer, rank

_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32
_FUSED_EPSILON = 1e-12  # the default of the operators that also add
Outputs = list[ir.Value | None]


def layer_norm(op: Writer, x: ir.Value, scale: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    """Before opset 17 made it standard, ONNX Runtime had it under the same name."""
    return _normalized(op, x, scale, bias, 1e-5, centred=True)


def rms_norm(op: Writer, x: ir.Value, scale: ir.Value) -> ir.Value:
    return _normalized(op, x, scale, None, 1e-5, centred=False)


def skip_layer_norm(
    op: Writer,
    x: ir.Value,
    skip: ir.Value,
    scale: ir.Value,
    shift: ir.Value | None = None,
    bias: ir.Value | None = None,
) -> Outputs:
    total = op.Add(op.plus(x, bias), skip)
    return [_normalized(op, total, scale, shift, _FUSED_EPSILON, centred=True), None, None, total]


def skip_rms_norm(
    op: Writer, x: ir.Value, skip: ir.Value, scale: ir.Value, bias: ir.Value | None = None
) -> Outputs:
    total = op.Add(op.plus(x, bias), skip)
    return [_normalized(op, total, scale, None, _FUSED_EPSILON, centred=False), None, None, total]


def embed_layer_norm(
    op: Writer,
    ids: ir.Value,
    segment_ids: ir.Value | None,
    words: ir.Value,
    places: ir.Value,
    segments: ir.Value | None,
    scale: ir.Value,
    shift: ir.Value,
    mask: ir.Value | None = None,
    position_ids: ir.Value | None = None,
) -> Outputs:
    """Its second output is the length of each row's mask, which Attention takes."""
    if position_ids is None:
        position_ids = op.positions(op.size(ids, 1))
    total = op.Add(op.Gather(words, ids), op.Gather(places, position_ids))
    if segment_ids is not None:
        total = op.Add(total, op.Gather(segments, segment_ids))
    result = _normalized(op, total, scale, shift, _FUSED_EPSILON, centred=True)
    if mask is None:
        lengths = op.Expand(op.constant(0, _INT32), op.slice(op.Shape(ids), 0, 0, 1))
    else:
        lengths = op.along("ReduceSum", mask, [1], keepdims=0)
    return [result, lengths, total]


def _normalized(
    op: Writer,
    x: ir.Value,
    scale: ir.Value,
    shift: ir.Value | None,
    default_epsilon: float,
    *,
    centred: bool,
) -> ir.Value:
    axis, epsilon = op.setting("axis", -1), op.setting("epsilon", default_epsilon)
    if centred and op.opset >= 17:
        inputs = (x, scale) if shift is None else (x, scale, shift)
        return op.LayerNormalization(*inputs, axis=axis, epsilon=epsilon)
    axes = list(range(axis if axis < 0 else axis - rank(x), 0))
    is_narrow = op.dtype.bitwidth < 32  # the fused kernels take their statistics in fp32
    wide = _FLOAT if is_narrow else op.dtype
    if is_narrow:
        x = op.cast(x, wide)
    if centred:
        x = op.Sub(x, op.along("ReduceMean", x, axes))
    variance = op.along("ReduceMean", op.Pow(x, op.constant(2, wide)), axes)
    unit = op.Div(x, op.Sqrt(op.Add(variance, op.constant(epsilon, wide))))
    if (result_type := scale.dtype or op.dtype) != wide:
        unit = op.cast(unit, result_type)
    return op.plus(op.Mul(unit, scale), shift)
