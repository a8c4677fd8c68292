"""The checks: each is a small model with the settings to run it with."""

from dataclasses import dataclass, field

from trtflow.artifacts import Shape


@dataclass(frozen=True)
class Check:
    """`graph` is in ONNX's text form. Its `weights` and its `data` are random, of these shapes."""

    graph: str
    overrides: tuple[str, ...]
    weights: dict[str, Shape] = field(default_factory=dict)
    data: dict[str, Shape] = field(default_factory=dict)
    precision: str = "fp32"
    library: str | None = None
    """The only one that it is for."""


_RANGE = "+dims.batch=[1,4,8]"
_RESIDUAL = """(float[batch,32,16,16] x) => (float[batch,32,16,16] y) {
    a = Conv<pads=[1,1,1,1]>(x, first)
    b = Relu(a)
    c = Conv<pads=[1,1,1,1]>(b, second)
    d = Add(c, b)
    e = Relu(d)
    f = Conv<pads=[1,1,1,1]>(e, first)
    y = Add(f, e) }"""
_FILTERS: dict[str, Shape] = {"first": (32, 32, 3, 3), "second": (32, 32, 3, 3)}
_DENSE = """(float[batch,64] x) => (float[batch,64] y) {
    a = MatMul(x, first)
    b = Relu(a)
    y = MatMul(b, second) }"""
_MATRICES: dict[str, Shape] = {"first": (64, 64), "second": (64, 64)}
_ATTENTION = """(int64[batch,length] ids, int32[batch,length] mask) => (float[batch,length,64] y) {
    e = Gather(table, ids)
    a = com.microsoft.Attention<num_heads=2>(e, qkv, bias, mask)
    y = com.microsoft.SkipLayerNormalization(a, e, scale) }"""
_UPSAMPLING = """(float[batch,16,8,8] x) => (float[batch,16,16,16] y) {
    a = Conv(x, first)
    y = ConvTranspose<strides=[2,2]>(a, second) }"""
_RESIZING = "(float[1,4] x, int64[2] size) => (float[?,?] y) { y = Expand(x, size) }"
_STATE = "(float[2,64] x, float[2,4] state) => (float[2,64] y, float[2,4] state) { y = Tanh(x) }"
_DETERMINANT = """(float[batch,3,3] x) => (float[batch] y) {
    a = Tanh(x)
    b = Det(a)
    y = Tanh(b) }"""
_QUANTIZED = ("+dims.batch=4", "validate.tolerance=0.2")
_IMAGES: dict[str, Shape] = {"x": (16, 32, 16, 16)}

CHECKS = {
    "fp32": Check(_RESIDUAL, ("+dims.batch=1",), _FILTERS),
    "fp16": Check(_RESIDUAL, (_RANGE,), _FILTERS, precision="fp16"),
    "attention": Check(
        _ATTENTION,
        (_RANGE, "+dims.length=[2,16,32]", "batching.max_sizes=2"),
        {"table": (50, 64), "qkv": (64, 192), "bias": (192,), "scale": (64,)},
        precision="fp16",
    ),
    "bf16": Check(
        _UPSAMPLING,
        ("+dims.batch=4",),
        {"first": (16, 16, 1, 1), "second": (16, 16, 2, 2)},
        precision="bf16",
    ),
    "int8": Check(_DENSE, _QUANTIZED, _MATRICES, {"x": (64, 64)}, "int8"),
    "int8_residual": Check(_RESIDUAL, _QUANTIZED, _FILTERS, _IMAGES, "int8", "standard"),
    "fp8": Check(_DENSE, _QUANTIZED, _MATRICES, {"x": (64, 64)}, "fp8"),
    "shape_tensor": Check(
        _RESIZING, ("shapes.min=size:1x4", "shapes.opt=size:2x4", "shapes.max=size:8x4")
    ),
    "state": Check(_STATE, ()),
    "partition": Check(_DETERMINANT, (_RANGE, "partition.enabled=true")),
    "version_compatible": Check(
        _DENSE, (_RANGE, "build.version_compatible=true"), _MATRICES, library="standard"
    ),
}
