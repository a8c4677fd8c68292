"""Each rewrite against the original graph on ONNX Runtime, at sizes that it was not told."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import graphs
import transformer
import trtflow
from conftest import run
from graphs import noise
from trtflow.optimize import catalog, rewriting

few = settings(max_examples=12)
batches, sides = st.integers(0, 3), st.integers(9, 20)


def rewritten(*names):
    rows = [row for row in catalog.REWRITES.values() if row.name in names]
    optimization = rewriting.optimize(Path("m.onnx"), Path("new.onnx"), rows)
    if optimization:
        onnx.checker.check_model("new.onnx")
    return optimization.rewrites if optimization else {}


def operators():
    return [node.op_type for node in onnx.load("new.onnx").graph.node]


def assert_same(inputs, tolerance=2e-5):
    right, got = graphs.answer(inputs), graphs.answer(inputs, "new.onnx")
    assert list(got) == list(right)
    for name in right:
        assert got[name].shape == right[name].shape
        scale = np.abs(right[name]).max(initial=0)
        np.testing.assert_allclose(got[name], right[name], atol=tolerance * scale)


def conv(channels, filters, after="y = Identity(c)", opset=18, bias=True, **attributes):
    spelled = ", ".join(f"{key}={value}" for key, value in attributes.items())
    graphs.write(
        f"(float[batch,{channels},height,width] x) => (float[?,?,?,?] y) {{"
        f" c = Conv<{spelled}>(x, w{', b' * bias})\n {after} }}",
        opset=opset,
        w=filters,
        b=noise(len(filters)),
        tokens=[0, 0, -1, 1],
    )


@few
@given(st.integers(1, 4), st.integers(4, 8), st.integers(4, 6), batches, sides, sides, st.data())
def test_patches(channels, high, wide, batch, height, width, data):
    after = data.draw(st.sampled_from(["y = Identity(c)", "y = Reshape(c, tokens)"]))
    assume(batch or "Identity" in after)
    options = {"opset": data.draw(st.sampled_from([11, 18])), "bias": data.draw(st.booleans())}
    conv(channels, noise(5, channels, high, wide), after, strides=[high, wide], **options)
    assert rewritten("patches") == {"patches": 1}
    assert "Conv" not in operators()
    assert_same({"x": noise(batch, channels, height, width)})


@settings(max_examples=40)
@given(
    st.integers(1, 4),
    st.tuples(st.integers(2, 7), st.integers(2, 7)),
    st.lists(st.integers(0, 3), min_size=4, max_size=4),
    st.sampled_from([2, 2, 2, 1]),
    st.tuples(st.integers(1, 2), sides, sides),
)
def test_stem(channels, kernel, pads, stride, sizes):
    conv(channels, noise(40, channels, *kernel), strides=[stride, stride], pads=pads)
    assert rewritten("stem") == {"stem": 1}
    assert_same({"x": noise(sizes[0], channels, *sizes[1:])})


@few
@given(st.sampled_from([2, 4, 8, 12]), st.integers(1, 5), st.integers(1, 2), sides)
def test_groups(width, outputs, stride, side):
    count = 96 // width
    filters = noise(count * outputs, width, 3, 3)
    conv(96, filters, group=count, strides=[stride, 1], pads=[1, 0, 1, 1])
    assert rewritten("groups") == {"groups": 1}
    assert_same({"x": noise(2, 96, side, 9)})


@pytest.mark.parametrize(
    ("channels", "filters", "attributes"),
    [
        (3, (40, 3, 4, 4), {"strides": [4, 4], "pads": [1, 1, 1, 1]}),
        (3, (40, 3, 4, 4), {"strides": [4, 4], "dilations": [2, 2]}),
        (3, (40, 3, 3, 3), {"strides": [2, 2], "auto_pad": '"SAME_UPPER"'}),
        (3, (32, 3, 3, 3), {"strides": [2, 2]}),
        (64, (64, 1, 3, 3), {"group": 64}),
        (64, (64, 64, 4, 4), {"strides": [4, 4]}),
    ],
)
def test_other_convolutions_are_left_alone(channels, filters, attributes):
    conv(channels, noise(*filters), **attributes)
    assert rewritten(*catalog.REWRITES) == {}
    assert not Path("new.onnx").exists()


def shortcut(side, stride, other=None):
    graphs.write(
        f"(float[batch,4,{side},{side}] x, float[batch,6,{other},{other}] z) => (float[?,?,?,?] y) {{"
        f" p = Conv<strides=[{stride},{stride}]>(x, a, b)\n q = Conv(z, c)\n y = Add(q, p) }}",
        a=noise(24, 4, 1, 1),
        b=noise(24),
        c=noise(24, 6, 1, 1),
    )


@few
@given(sides, st.integers(1, 3), st.integers(1, 3))
def test_shortcut(side, stride, batch):
    small = -(-side // stride)
    shortcut(side, stride, small)
    assert rewritten("shortcut") == {"shortcut": 1}
    assert operators().count("Conv") == 1
    assert_same({"x": noise(batch, 4, side, side), "z": noise(batch, 6, small, small)})


@pytest.mark.parametrize("sides", [(8, 1), ("side", "other"), ("?", "?")])
def test_a_sum_that_may_broadcast_is_no_shortcut(sides):
    shortcut(sides[0], 1, sides[1])
    assert rewritten("shortcut") == {}


@few
@given(
    st.integers(33, 70).filter(lambda width: width % 8),
    st.sampled_from(["Relu(h)", "Sigmoid(h)", "Clip(h, low)"]),
    st.sampled_from(["Conv", "MatMul", "Gemm"]),
)
def test_channels(width, activation, operator):
    shape, first, second, a, c = {
        "Conv": ("batch,5,7,7", "Conv(x, a, b)", "Conv(t, c)", (width, 5, 3, 3), (6, width, 1, 1)),
        "MatMul": ("batch,7,5", "Add(b, m)", "MatMul(t, c)", (5, width), (width, 6)),
        "Gemm": ("batch,5", "Gemm(x, a, b)", "Gemm<transB=1>(t, c, d)", (5, width), (6, width)),
    }[operator]
    graphs.write(
        f"(float[{shape}] x) => (float[{shape.replace('5', '?').replace('7', '?')}] y) {{"
        f" {'m = MatMul(x, a)' * (operator == 'MatMul')}\n h = {first}\n t = {activation}\n y = {second} }}",
        a=noise(*a),
        b=noise(width),
        c=noise(*c),
        d=noise(6),
        low=0.5,
    )
    assert rewritten("channels") == {"channels": 1}
    assert_same({"x": noise(2, *map(int, shape.split(",")[1:]))})


MEANS = {
    "m = GlobalAveragePool(x)": 18,
    "m = ReduceMean<axes=[2,3]>(x)": 13,
    "m = ReduceMean(x, axes)": 18,
    "f = ReduceMean<keepdims=0>(x, axes)\n m = Unsqueeze(f, axes)": 18,
}


def gated(mean, size, opset=18, last="Mul(x, s)"):
    graphs.write(
        f"(float[batch,4,{size}] x) => (float[?,?,?,?] y) {{ {mean}\n c = Conv(m, w)\n"
        f" s = Sigmoid(c)\n y = {last} }}",
        opset=opset,
        axes=[-1, -2],
        w=noise(4, 4, 1, 1),
    )


@few
@given(st.sampled_from(list(MEANS)), st.integers(1, 3), st.integers(8, 60), st.integers(8, 60))
def test_squeeze(mean, batch, height, width):
    gated(mean, f"{height},{width}", MEANS[mean])
    assert rewritten("squeeze") == {"squeeze": 1}
    assert "AveragePool" in operators()
    assert_same({"x": noise(batch, 4, height, width) + 1})


@pytest.mark.parametrize(
    "case",
    [
        ("m = GlobalAveragePool(x)", "height,width"),
        ("m = GlobalAveragePool(x)", "14,14", 18, "Relu(s)"),
        ("m = ReduceMean<axes=[1,2]>(x)", "14,14", 13),
        ("m = ReduceMean(x)", "14,14"),
        ("m = GlobalAveragePool(x)", "400,400"),
        ("m = GlobalAveragePool(x)\n d = Sub(x, m)\n g = Mul(x, x)", "14,14", 18, "Mul(d, s)"),
    ],
)
def test_other_means_are_left_alone(case):
    gated(*case)
    assert rewritten("squeeze") == {}


def test_sizes_that_were_left_inside_a_graph_with_edited_inputs_are_not_trusted():
    gated("r = Relu(x)\n m = GlobalAveragePool(r)", "14,14", last="Mul(r, s)")
    model = onnx.shape_inference.infer_shapes(onnx.load("m.onnx"))
    onnx.save(model, "m.onnx")
    assert rewritten("squeeze") == {"squeeze": 1}
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 20
    onnx.save(model, "m.onnx")
    assert rewritten("squeeze") == {"squeeze": 1}
    assert list(onnx.load("new.onnx").graph.node[1].attribute[0].ints) == [20, 14]
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    onnx.save(model, "m.onnx")
    assert rewritten("squeeze") == {}


GELUS = {
    "one node": "y = Gelu(x)",
    "torch": "a = Div(x, root)\n e = Erf(a)\n s = Add(e, one)\n m = Mul(x, s)\n y = Mul(m, half)",
    "half first": "m = Mul(half, x)\n a = Div(x, root)\n e = Erf(a)\n s = Add(one, e)\n y = Mul(s, m)",
    "distributed": "m = Mul(x, half)\n a = Mul(m, root)\n e = Erf(a)\n s = Mul(e, m)\n y = Add(s, m)",
    "tanh": "m = Mul(x, half)\n p = Pow(x, three)\n c = Mul(p, small)\n a = Add(x, c)\n"
    " u = Mul(a, slope)\n e = Tanh(u)\n s = Add(e, one)\n y = Mul(m, s)",
}
NUMBERS = {"root": 2**0.5, "one": 1.0, "half": 0.5, "three": 3.0, "small": 0.044715}
NUMBERS |= {"slope": (2 / np.pi) ** 0.5}


@pytest.mark.parametrize("spelling", GELUS)
@settings(max_examples=3)
@given(scale=st.floats(0.1, 300))
def test_gelu(spelling, scale):
    opset = 20 if spelling == "one node" else 12
    graphs.write(f"(float[n] x) => (float[n] y) {{ {GELUS[spelling]} }}", opset=opset, **NUMBERS)
    assert rewritten("gelu") == {"gelu": 1}
    assert operators() == ["Gelu"]
    inputs = {"x": noise(999, scale=scale)}
    difference = graphs.answer(inputs)["y"] - graphs.answer(inputs, "new.onnx")["y"]
    assert np.abs(difference).max() < 5e-4


@pytest.mark.parametrize(
    "body",
    [
        GELUS["torch"].replace("Div(x, root)", "Div(x, three)"),
        GELUS["torch"].replace("Mul(x, s)", "Mul(z, s)"),
        GELUS["torch"].replace("Mul(m, half)", "Mul(m, halves)"),
        "s = Softplus(x)\n e = Tanh(s)\n y = Mul(x, e)",
    ],
)
def test_what_only_looks_like_gelu_is_left_alone(body):
    halves = np.full((1, 1), 0.5, np.float32)
    graphs.write(f"(float[n] x, float[n] z) => (float[n] y) {{ {body} }}", halves=halves, **NUMBERS)
    assert rewritten("gelu") == {}


def norm(square="Pow(d, two)", divide="n = Div(d, r)", axis=-1):
    graphs.write(
        f"(float[batch,8,8] x) => (float[batch,8,8] y) {{ m = ReduceMean<axes=[{axis}]>(x)\n"
        f" d = Sub(x, m)\n s = {square}\n v = ReduceMean<axes=[{axis}]>(s)\n e = Add(v, eps)\n"
        f" r = Sqrt(e)\n {divide}\n g = Mul(scale, n)\n y = Add(g, bias) }}",
        opset=11,
        two=2.0,
        eps=0.01,
        scale=noise(8),
        bias=noise(8, seed=1),
    )


@few
@given(
    st.sampled_from(["Pow(d, two)", "Mul(d, d)"]),
    st.sampled_from(["n = Div(d, r)", "i = Reciprocal(r)\n n = Mul(i, d)"]),
    st.sampled_from([-1, 2]),
    st.floats(0.01, 100),
)
def test_layer_norm(square, divide, axis, scale):
    norm(square, divide, axis)
    assert rewritten("layer_norm") == {"layer_norm": 1}
    assert operators() == ["LayerNormalization"]
    assert_same({"x": noise(3, 8, 8, scale=scale) + np.float32(scale)})


@pytest.mark.parametrize("change", [{"axis": 1}, {"square": "Mul(x, x)"}, {"square": "Mul(d, x)"}])
def test_other_normalizations_are_left_alone(change):
    norm(**change)
    assert rewritten("layer_norm") == {}


EXACT = [name for name, row in catalog.REWRITES.items() if row.is_exact]
styles = st.fixed_dictionaries(
    {
        "exporter": st.sampled_from(["eager", "torchscript", "dynamo"]),
        "fused": st.booleans(),
        "norm_first": st.booleans(),
        "masked": st.booleans(),
        "token": st.sampled_from([None, 0, -1]),
    }
)


@pytest.mark.parametrize(
    ("names", "style"),
    [
        ("attention", {"exporter": "torchscript"}),
        ("attention", {"exporter": "dynamo"}),
        ("position_bias", {"positions": 5}),
        ("heads", {"fused": True}),
        ("qkv_bias", {}),
        ("attention heads qkv_bias token_order", {}),
        ("gelu_product", {"token": None}),
        ("gelu_product norm_rows", {"token": None}),
        ("unread_rows", {"token": 0}),
        ("unread_rows", {"token": -1}),
    ],
)
@settings(max_examples=6)
@given(drawn=styles, batch=st.integers(1, 3), length=st.integers(1, 7))
def test_a_transformer(names, style, drawn, batch, length):
    transformer.write(**drawn | style)
    assert names.split()[-1] in rewritten(*names.split())
    assert_same(transformer.inputs(batch, style.get("positions", length)))


@settings(max_examples=20)
@given(styles, st.integers(1, 3), st.integers(1, 7))
def test_all_exact_rewrites_together(style, batch, length):
    transformer.write(**style)
    applied = rewritten(*EXACT)
    assert applied["qkv_bias"] == 6
    assert applied.keys() >= {"token_order", "gelu_product", "norm_rows"}
    assert_same(transformer.inputs(batch, length))


@settings(max_examples=6)
@given(st.sampled_from([None, 0]), st.integers(1, 3), st.integers(1, 7))
def test_tokens_stay_in_order_through_a_root_mean_square(token, batch, length):
    counts = []
    for like_t5 in (False, True):
        transformer.write(like_t5=like_t5, token=token)
        assert "token_order" in rewritten("attention", "unread_rows", "qkv_bias", "token_order")
        counts.append(operators().count("Transpose"))
    assert counts[0] == counts[1]
    assert_same(transformer.inputs(batch, length))


def test_a_token_in_the_middle_or_one_that_is_read_twice_keeps_all_rows():
    transformer.write(token=2)
    assert rewritten("unread_rows") == {}
    transformer.write(token=0, also_hidden=True)
    assert rewritten("unread_rows") == {}


def test_a_name_that_a_rewrite_would_give_is_not_taken_from_the_model():
    graphs.write(
        "(float[batch,3,8,8] x) => (float[?,?,?,?] y) { c = Conv<strides=[4,4]>(x, w)\n y = Mul(c, k) }",
        w=noise(5, 3, 4, 4),
        k=2.0,
    )
    model = onnx.load("m.onnx")
    model.graph.node[1].name = "to_c/MatMul"
    model.graph.node[1].input[1] = model.graph.initializer[1].name = "to_c/weight"
    onnx.save(model, "m.onnx")
    assert rewritten("patches") == {"patches": 1}
    assert [n.op_type for n in onnx.load("new.onnx").graph.node if n.name == "to_c/MatMul"] == [
        "Mul"
    ]
    assert_same({"x": noise(2, 3, 8, 8)})


def test_a_normalization_whose_axis_is_counted_from_the_front():
    graphs.write(
        """(float[batch,5,8] x) => (float[batch,5,16] y) { n = LayerNormalization<axis=2>(x, g)
        p = MatMul(n, w)
        y = Gelu<approximate="tanh">(p) }""",
        opset=20,
        g=noise(8),
        w=noise(8, 16),
    )
    assert rewritten("gelu_product", "norm_rows") == {"gelu_product": 1, "norm_rows": 1}
    assert_same({"x": noise(2, 5, 8)})


def test_weights_that_layers_share_are_not_copied_for_each():
    graphs.write(
        """(float[batch,5,8] x) => (float[batch,5,8] y) { p = MatMul(x, w)
        h = Gelu<approximate="tanh">(p)
        same = Identity(w)
        q = MatMul(h, same)
        y = Gelu<approximate="tanh">(q) }""",
        opset=20,
        w=noise(8, 8),
    )
    assert rewritten("gelu_product") == {}


def rotated(width, last="Softmax"):
    graphs.write(
        f"""(float[batch,2,length,{width}] x, float[1,length,1] places) => (float[?,?,?,?] y) {{
            phase = Mul(places, rates)
            sin = Sin(phase)
            cos = Cos(phase)
            other = Neg(x)
            along = Mul(x, cos)
            across = Mul(other, sin)
            q = Add(along, across)
            k = Transpose<perm=[0,1,3,2]>(q)
            scores = MatMul(q, k)
            y = {last}(scores) }}""",
        rates=noise(width),
    )


@few
@given(st.integers(2, 9), st.integers(1, 3), sides)
def test_rotary(width, batch, length):
    rotated(width)
    assert rewritten("rotary") == {"rotary": 2}
    assert_same({"x": noise(batch, 2, length, width), "places": noise(1, length, 1, scale=100)})


def test_other_sines_are_left_alone():
    rotated(8, "Tanh")
    assert rewritten("rotary") == {}


def masked(
    rows="t = GreaterOrEqual(rows, zero)", start=0, expanded=False, last="Softmax", queries="q"
):
    graphs.write(
        f"""(float[batch,2,length,32] q, int64[batch,length] mask) => (float[?,?,?,?] y) {{
            size = Shape<start=1>(mask)
            count = Squeeze(size)
            end = Add(count, start)
            places = Range(start, end, one)
            rows = Unsqueeze(places, around)
            {rows}
            every = And(yes, t)
            flags = Cast<to=9>(mask)
            keys = Unsqueeze(flags, between)
            both = And(every, keys)
            whole = Concat<axis=0>(size, size)
            allowed = {"Expand(both, whole)" if expanded else "Cast<to=9>(both)"}
            bias = Where(allowed, nothing, low)
            k = Transpose<perm=[0,1,3,2]>(q)
            pooled = ReduceMean(q, tokens)
            scores = MatMul({queries}, k)
            sum = Add(scores, bias)
            shares = {last}(sum)
            y = MatMul(shares, q) }}""",
        start=start,
        zero=0,
        one=1,
        yes=True,
        around=[0, 1, 3],
        between=[1, 2],
        tokens=[2],
        nothing=0.0,
        low=-1e30,
    )


@few
@given(st.booleans(), st.integers(0, 3), st.integers(1, 3), st.integers(1, 9))
def test_key_mask(expanded, start, batch, length):
    masked(start=start, expanded=expanded)
    assert rewritten("key_mask") == {"key_mask": 1}
    assert not {"Range", "Expand"} & {*operators()}
    mask = (noise(batch, length) > 0).astype(np.int64)
    assert_same({"q": noise(batch, 2, length, 32, scale=0.3), "mask": mask})


@pytest.mark.parametrize(
    "change",
    [
        {"start": -1},
        {"rows": "t = GreaterOrEqual(rows, one)"},
        {"rows": "t = GreaterOrEqual(rows, places)"},
        {"last": "Tanh"},
        {"queries": "pooled"},
    ],
)
def test_a_mask_that_differs_between_queries_is_left_alone(change):
    masked(**change)
    assert rewritten("key_mask") == {}


@pytest.mark.gpu
def test_a_key_mask_with_holes_is_right_in_an_engine():
    masked()
    words = ["model=m.onnx", "+dims.batch=3", "+dims.length=64", "precision=fp16"]
    result = run(*words, "~stages.benchmark")
    assert "key_mask" in result.optimization.rewrites
    mask = np.int64([np.arange(64) > 20, np.arange(64) < 9, noise(64) > 0])
    inputs = {"q": noise(3, 2, 64, 32, scale=0.3), "mask": mask}
    with trtflow.load(result.engine.path) as engine:
        assert graphs.error(engine(inputs)["y"], graphs.answer(inputs)["y"]) < 0.003
