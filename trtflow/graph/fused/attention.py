"""Softmax(scale Q Kᵀ + bias + mask) V, and the rotation that gives Q and K their positions.

Between the projections and the result, tensors are batch, head, token, channel.
"""

import itertools

import onnx_ir as ir

from trtflow.graph.fused.writer import NoStandardForm, Writer, rank, require

_INT64 = ir.DataType.INT64
Outputs = list[ir.Value | None]


def attention(
    op: Writer,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    past: ir.Value | None = None,
    score_bias: ir.Value | None = None,
) -> Outputs:
    """One product gives Q, K and V. `past` and the second output stack the keys and values."""
    require(not op.setting("do_rotary") and not op.setting("past_present_share_buffer"))
    widths = op.setting("qkv_hidden_sizes") or [_fixed_size(weight, 1) // 3] * 3
    projected = op.plus(op.MatMul(x, weight), bias)
    ends = itertools.pairwise([0, *itertools.accumulate(widths)])
    q, k, v = (_in_heads(op, op.slice(projected, 2, start, end)) for start, end in ends)
    if past is not None:
        k = op.Concat(op.Gather(past, op.integer(0)), k, axis=2)
        v = op.Concat(op.Gather(past, op.integer(1)), v, axis=2)
    result = _attend(op, q, k, v, mask, score_bias, widths[0])
    return [result, op.Concat(*(op.along("Unsqueeze", each, [0]) for each in (k, v)), axis=0)]


def multi_head_attention(
    op: Writer,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    score_bias: ir.Value | None = None,
    past_k: ir.Value | None = None,
    past_v: ir.Value | None = None,
) -> Outputs:
    """Keys and values with four axes are an encoder's, already in heads and with their bias."""
    width = _fixed_size(q, 2)
    biases: Outputs = [None] * 3
    if bias is not None:
        ends = itertools.pairwise([0, width, 2 * width, _fixed_size(bias, 0)])
        biases = [op.slice(bias, 0, start, end) for start, end in ends]
    q = _in_heads(op, op.plus(q, biases[0]))
    if rank(k) == 3:
        k, v = _in_heads(op, op.plus(k, biases[1])), _in_heads(op, op.plus(v, biases[2]))
    if past_k is not None:
        k, v = op.Concat(past_k, k, axis=2), op.Concat(past_v, v, axis=2)
    return [_attend(op, q, k, v, mask, score_bias, width), op.Identity(k), op.Identity(v)]


def rotary_embedding(
    op: Writer, x: ir.Value, positions: ir.Value, cosines: ir.Value, sines: ir.Value
) -> ir.Value:
    """Turns pairs of channels: neighbours if `interleaved`, else those half a head apart."""
    require(op.setting("scale", 1) == 1 and not op.setting("is_packed_batching"))
    half = _fixed_size(cosines, 1)
    is_partial, is_flat = bool(op.setting("rotary_embedding_dim")), rank(x) == 3
    if rank(positions) < 2:  # the first token's position
        positions = op.Add(op.positions(op.size(x, 1 if is_flat else 2)), positions)
        positions = op.reshape(positions, 1, -1)
    heads_axis = 2 if is_flat else 1
    cos, sin = (
        op.along("Unsqueeze", op.Gather(table, positions), [heads_axis])
        for table in (cosines, sines)
    )
    if is_flat:
        x = op.reshape(x, 0, 0, *([op.setting("num_heads"), -1] if is_partial else [-1, 2 * half]))

    def every_other(start: int) -> ir.Value:
        return op.Slice(x, op.ints(start), op.ints(2 * half), op.ints(3), op.ints(2))

    if op.setting("interleaved"):
        a, b = every_other(0), every_other(1)
    else:
        a, b = op.slice(x, 3, 0, half), op.slice(x, 3, half, 2 * half)
    parts = [op.Sub(op.Mul(a, cos), op.Mul(b, sin)), op.Add(op.Mul(b, cos), op.Mul(a, sin))]
    if op.setting("interleaved"):
        pairs = op.Concat(*(op.along("Unsqueeze", part, [4]) for part in parts), axis=4)
        parts = [op.reshape(pairs, 0, 0, 0, 2 * half)]
    if is_partial:
        parts.append(op.slice(x, 3, 2 * half))
    turned = op.Concat(*parts, axis=3)
    return op.reshape(turned, 0, 0, -1) if is_flat else turned


def _fixed_size(value: ir.Value, axis: int) -> int:
    size = value.shape[axis] if value.shape is not None and axis < len(value.shape) else None
    if not isinstance(size, int):
        raise NoStandardForm
    return size


def _in_heads(op: Writer, x: ir.Value) -> ir.Value:
    return op.Transpose(op.reshape(x, 0, 0, op.setting("num_heads"), -1), perm=[0, 2, 1, 3])


def _attend(
    op: Writer,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    mask: ir.Value | None,
    score_bias: ir.Value | None,
    width: int,
) -> ir.Value:
    scale = op.setting("scale") or (width // op.setting("num_heads")) ** -0.5
    scores = op.Mul(op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), op.number(scale))
    scores = op.plus(scores, score_bias)
    keys = op.positions(op.size(k, 2))
    if mask is not None:
        penalty = op.number(max(op.setting("mask_filter_value", -10_000), op.lowest))
        scores = op.Add(scores, op.Where(_hidden(op, mask, keys, q), penalty, op.number(0)))
    if op.setting("unidirectional"):  # the queries are the last of the keys
        count = op.size(q, 2)
        queries = op.Add(op.positions(count), op.Sub(op.size(k, 2), count))
        is_later = op.Greater(keys, op.reshape(queries, -1, 1))
        scores = op.Where(is_later, op.number(op.lowest), scores)
    mixed = op.MatMul(op.Softmax(scores, axis=3), v)
    return op.reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), 0, 0, -1)


def _hidden(op: Writer, mask: ir.Value, keys: ir.Value, q: ir.Value) -> ir.Value:
    """Which scores the mask hides. With one axis it has each row's end, and then may have its start."""
    axes, mask = rank(mask), op.cast(mask, _INT64)
    require(axes <= 3)
    if axes > 1:
        return op.along("Unsqueeze", op.Less(mask, op.integer(1)), [1, 2] if axes == 2 else [1])
    rows = op.positions(op.size(q, 0))
    padded = op.Concat(mask, op.Mul(rows, op.integer(0)), axis=0)
    ends, starts = (
        op.reshape(op.Gather(padded, places), -1, 1, 1, 1)
        for places in (rows, op.Add(rows, op.size(q, 0)))
    )
    return op.Or(op.Less(keys, starts), op.Not(op.Less(keys, ends)))
