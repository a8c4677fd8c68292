"""The scalers and linear models of ai.onnx.ml, which sklearn-onnx writes. All compute in fp32."""

import numpy as np
import onnx_ir as ir

from trtflow.graph.fused.writer import Writer, rank, require

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def scaler(op: Writer, x: ir.Value) -> ir.Value:
    require(x.dtype != ir.DataType.DOUBLE)  # it would subtract in that type
    offset, scale = (op.constant(op.setting(name), _FLOAT) for name in ("offset", "scale"))
    return op.Mul(op.Sub(op.cast(x, _FLOAT), offset), scale)


def normalizer(op: Writer, x: ir.Value) -> ir.Value:
    """A row whose norm is zero stays as it is."""
    norm, x = op.setting("norm", "MAX"), op.cast(x, _FLOAT)
    if norm == "MAX":
        size = op.along("ReduceMax", x, [-1])
    else:
        size = op.along("ReduceL1" if norm == "L1" else "ReduceL2", x, [-1])
    zero, one = op.constant(0, _FLOAT), op.constant(1, _FLOAT)
    return op.Div(x, op.Where(op.Equal(size, zero), one, size))


def binarizer(op: Writer, x: ir.Value) -> ir.Value:
    return op.Cast(op.Greater(x, op.number(op.setting("threshold", 0))), to=int(op.dtype))


def imputer(op: Writer, x: ir.Value) -> ir.Value:
    require(op.setting("imputed_value_floats"))
    missing = op.setting("replaced_value_float", 0)
    is_missing = op.IsNaN(x) if np.isnan(missing) else op.Equal(x, op.number(missing))
    return op.Where(is_missing, op.constant(op.setting("imputed_value_floats"), op.dtype), x)


def array_feature_extractor(op: Writer, x: ir.Value, indices: ir.Value) -> ir.Value:
    """From a vector, it gives one row."""
    require(x.dtype not in (None, ir.DataType.STRING))
    shape = (1, -1) if rank(x) == 1 else (-1,)
    return op.Gather(x, op.reshape(indices, *shape), axis=rank(x) - 1)


def linear_regressor(op: Writer, x: ir.Value) -> ir.Value:
    require(op.setting("post_transform", "NONE") == "NONE")
    return _scores(op, x, op.setting("targets", 1))


def linear_classifier(op: Writer, x: ir.Value) -> list[ir.Value]:
    """With a row of coefficients for each class, and whole numbers as labels."""
    labels, transform = op.setting("classlabels_ints", ()), op.setting("post_transform", "NONE")
    require(len(labels) == len(op.setting("intercepts", ())) > 1)
    require(transform in ("NONE", "LOGISTIC", "SOFTMAX"))
    scores = _scores(op, x, len(labels))
    label = op.Gather(op.constant(labels, _INT64), op.ArgMax(scores, axis=1, keepdims=0))
    if transform != "NONE":
        scores = op.Sigmoid(scores) if transform == "LOGISTIC" else op.Softmax(scores, axis=1)
    return [label, scores]


def _scores(op: Writer, x: ir.Value, count: int) -> ir.Value:
    require(rank(x) == 2)
    weights = np.reshape(op.setting("coefficients"), (count, -1)).T
    product = op.MatMul(op.cast(x, _FLOAT), op.constant(np.ascontiguousarray(weights), _FLOAT))
    intercepts = op.setting("intercepts")
    return op.Add(product, op.constant(intercepts, _FLOAT)) if intercepts else product
