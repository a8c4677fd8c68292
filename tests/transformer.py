"""A transformer of two blocks, spelled as each of PyTorch's exporters spells one."""

import numpy as np

import graphs
from graphs import noise

WIDTH, HEADS = 32, 2


def inputs(batch, length):
    mask = np.ones((batch, length), np.float32)
    mask[0, 1 + length // 2 :] = 0
    return {"x": noise(batch, length, WIDTH), "mask": mask}


def write(
    exporter="eager",
    fused=False,
    norm_first=True,
    masked=True,
    token=None,
    positions=None,
    also_hidden=False,
    like_t5=False,
    gelu='Gelu<approximate="tanh">',
):
    """`fused` has one product for Q, K and V. `token` is the only one that the output reads.

    `like_t5` has no biases, and spells out a root-mean-square normalization.
    """
    lines, weights = [], {}

    def node(operator, *operands, name=None):
        names = [each if isinstance(each, str) else constant(each) for each in operands]
        name = name or f"t{len(lines)}"
        lines.append(f"{name} = {operator}({', '.join(names)})")
        return name

    def constant(value):
        weights[f"w{len(weights)}"] = value
        return f"w{len(weights) - 1}"

    def weight(*shape, scale=1.0):
        return noise(*shape, scale=scale, seed=len(weights))

    def linear(x, inputs, outputs, name):
        product = node("MatMul", x, weight(inputs, outputs, scale=inputs**-0.5), name=name)
        if like_t5:
            return product
        return node("Add", weight(outputs), product, name=f"{name}_bias")

    def norm(x, name):
        scale = weight(WIDTH, scale=0.3) + 1
        if like_t5:
            mean = node("ReduceMean", node("Pow", x, 2.0), [-1])
            factor = node("Reciprocal", node("Sqrt", node("Add", mean, 1e-6)))
            return node("Mul", scale, node("Mul", x, factor), name=name)
        return node("LayerNormalization", x, scale, weight(WIDTH, scale=0.3), name=name)

    def reshaped(x, like, *rest):
        return node("Reshape", x, node("Concat<axis=0>", node("Shape<end=2>", like), list(rest)))

    def heads(x, block):
        if not fused:
            parts = (linear(x, WIDTH, WIDTH, f"{each}{block}") for each in "qkv")
            cut = (reshaped(part, x, HEADS, WIDTH // HEADS) for part in parts)
            return [node("Transpose<perm=[0,2,1,3]>", each) for each in cut]
        cut = reshaped(linear(x, WIDTH, 3 * WIDTH, f"qkv{block}"), x, 3, HEADS, WIDTH // HEADS)
        stacked = node("Transpose<perm=[2,0,3,1,4]>", cut)
        if exporter == "eager":
            return [node("Gather", stacked, np.array(index)) for index in range(3)]
        if exporter == "dynamo":
            parts = [node("Slice", stacked, [index], [index + 1], [0]) for index in range(3)]
        else:
            parts = [f"part{block}{index}" for index in range(3)]
            node("Split", stacked, [1, 1, 1], name=", ".join(parts))
        return [node("Squeeze", part, [0]) for part in parts]

    def transposed(keys):
        if exporter != "dynamo":
            return node("Transpose<perm=[0,1,3,2]>", keys)
        shape = node("Shape", keys)
        first, tokens, width = (
            node("Slice", shape, [a], [b]) for a, b in [(0, -2), (-2, -1), (-1, 9)]
        )
        flat = node("Reshape", keys, node("Concat<axis=0>", [-1], tokens, width))
        flat = node("Transpose<perm=[0,2,1]>", flat)
        return node("Reshape", flat, node("Concat<axis=0>", first, width, tokens))

    def attention(x, block):
        queries, keys, values = heads(x, block)
        if exporter == "eager":
            scores = node("Div", node("MatMul", queries, transposed(keys)), 4.0)
        else:
            scores = node("MatMul", node("Mul", queries, 0.5), node("Mul", transposed(keys), 0.5))
        if positions:
            distances = np.subtract.outer(np.arange(positions), np.arange(positions))
            bias = node("Gather", weight(2 * positions, HEADS), distances)
            scores = node("Add", scores, node("Transpose<perm=[2,0,1]>", bias))
        if masked:
            hidden = node("Mul", node("Sub", 1.0, "mask"), -1e4)
            scores = node("Add", scores, node("Unsqueeze", hidden, [1, 2]))
        mixed = node("MatMul", node("Softmax", scores, name=f"softmax{block}"), values)
        joined = reshaped(node("Transpose<perm=[0,2,1,3]>", mixed), x, WIDTH)
        return linear(joined, WIDTH, WIDTH, f"out{block}")

    def mlp(x, block):
        wide = node(gelu, linear(x, WIDTH, 64, f"up{block}"), name=f"gelu{block}")
        return linear(wide, 64, WIDTH, f"down{block}")

    x = "x" if norm_first else norm("x", "norm")
    for block in range(2):
        for part in (attention, mlp):
            name = f"{part.__name__}_norm{block}"
            x = node("Add", x, part(norm(x, name) if norm_first else x, block))
            x = x if norm_first else norm(x, name)
    node("Identity", x, name="hidden")
    if token is None:
        node("Identity", "hidden", name="y")
    else:
        node("Gather<axis=1>", "hidden", np.array(token), name="y")
    tokens = f"float[batch,{positions or 'length'},{WIDTH}]"
    outputs = (tokens if token is None else f"float[batch,{WIDTH}]") + " y"
    outputs += f", {tokens} hidden" * also_hidden
    head = f"({tokens} x, float[batch,{positions or 'length'}] mask) => ({outputs})"
    return graphs.write(head + "{" + "\n".join(lines) + "}", opset=20, **weights)
