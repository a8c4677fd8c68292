"""Small models for the tests. Each function writes one into the working folder."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime


def noise(*shape, scale=1.0, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def write(text, path="m.onnx", opset=18, external=False, **weights):
    """Returns the override that names it. A node is named after its first output."""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}, "lab": 1]>\ng {text}'
    )
    for name, value in weights.items():
        value = np.float32(value) if isinstance(value, float) else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).with_name("w.bin").unlink(missing_ok=True) if external else None
    onnx.save(model, path, save_as_external_data=external, location="w.bin", size_threshold=64)
    return f"model={path}"


def answer(inputs, path="m.onnx"):
    session = onnxruntime.InferenceSession(str(path))
    return dict(
        zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def error(got, right):
    return np.linalg.norm(np.asarray(got, np.float64) - right) / np.linalg.norm(right)


def dense(path="m.onnx", seed=0, **options):
    return write(
        "(float[batch,32] x) => (float[batch,24] y) { h = MatMul(x, a)\n t = Tanh(h)\n y = MatMul(t, b) }",
        path,
        a=noise(32, 48, scale=0.2, seed=seed),
        b=noise(48, 24, seed=seed),
        **options,
    )


def pair():
    return write(
        "(float[batch,6] p, float[batch,6] q) => (float[batch,6] z, float[batch,6] a)"
        "{ a = Sub(p, q)\n z = Mul(a, q) }"
    )


def centred(axis=0):
    """Along axis 0, the mean mixes the rows."""
    return write(
        "(float[batch,8] x) => (float[batch,8] y) { mean = ReduceMean(x, axes)\n y = Sub(x, mean) }",
        axes=[axis],
    )


def stretch():
    return write("(float[1,4] x, int64[2] size) => (float[?,?] y) { y = Expand(x, size) }")


def embedding():
    return write(
        """(int64[batch,length] ids, int64[batch,length] mask) => (float[batch,length,32] y) {
            e = Gather(table, ids)
            k = Transpose<perm=[0,2,1]>(e)
            s = MatMul(e, k)
            m = Cast<to=1>(mask)
            hidden = Sub(one, m)
            low = Mul(hidden, lowest)
            bias = Unsqueeze(low, axis)
            t = Add(s, bias)
            p = Softmax(t)
            y = MatMul(p, e) }""",
        table=noise(37, 32, scale=0.3),
        one=1.0,
        lowest=np.finfo(np.float32).min,
        axis=[1],
    )


def layer_norm(scale):
    return write(
        """(float[batch,64] x) => (float[batch,64] y) {
            h = MatMul(x, a)
            mean = ReduceMean(h, last)
            d = Sub(h, mean)
            square = Mul(d, d)
            variance = ReduceMean(square, last)
            safe = Add(variance, epsilon)
            root = Sqrt(safe)
            unit = Div(d, root)
            y = MatMul(unit, b) }""",
        a=noise(64, 64, scale=scale),
        b=noise(64, 64, seed=1),
        last=[-1],
        epsilon=1e-12,
    )


def with_determinant():
    return write(
        """(float[batch,32] x) => (float[batch,8] y) {
            h = MatMul(x, a)
            r = Relu(h)
            m = Reshape(r, shape)
            det = Det(m)
            t = Tanh(det)
            y = MatMul(t, b) }""",
        a=noise(32, 32, scale=0.2),
        b=noise(8, 8),
        shape=[-1, 8, 2, 2],
    )


def prefix():
    """The output's length depends on the data."""
    return write(
        "(float[1,8] x) => (float[1,?] y) { n = ArgMax<axis=1, keepdims=0>(x)\n y = Slice(x, zero, n, one) }",
        zero=[0],
        one=[1],
    )


def residual(width=256, depth=12):
    """Each sum of the stream rounds a little, and no node stands out."""
    lines, weights = ["v0 = Identity(x)"], {}
    for i in range(depth):
        lines += [f"m{i} = MatMul(v{i}, w{i})", f"v{i + 1} = Add(m{i}, v{i})"]
        weights[f"w{i}"] = noise(width, width, scale=0.1 * width**-0.5, seed=i)
    body = "\n".join([*lines, f"y = Identity(v{depth})"])
    return write(f"(float[batch,{width}] x) => (float[batch,{width}] y) {{ {body} }}", **weights)


def with_offset(width=256, depth=6):
    """Two nodes round away most digits, though no value comes near fp16's limits."""
    lines, weights = ["v0 = Identity(x)"], {"offset": 700.0}
    for i in range(depth):
        lines += [f"m{i} = MatMul(v{i}, w{i})", f"t{i} = Tanh(m{i})"]
        lines += (
            [f"up = Add(t{i}, offset)", f"v{i + 1} = Sub(up, offset)"]
            if i == 2
            else [f"v{i + 1} = Add(t{i}, v{i})"]
        )
        weights[f"w{i}"] = noise(width, width, scale=width**-0.5, seed=i)
    body = "\n".join([*lines, f"y = Relu(v{depth})"])
    return write(f"(float[batch,{width}] x) => (float[batch,{width}] y) {{ {body} }}", **weights)
