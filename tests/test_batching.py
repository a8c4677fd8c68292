"""What may be padded and merged: the tests on the model, and the sizes that they lead to."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphs
from conftest import run
from graphs import noise
from trtflow.artifacts import Length, Profile, Profiles, Range
from trtflow.records.manifest import open_engine
from trtflow.samples.sizes import choose_sizes

RANGE = "+dims.batch=[1,8,32]"
TEXT = ["+dims.batch=[1,2,4]", "+dims.length=[1,16,64]"]
ROWS = "(float[batch,8] x) => (float[batch,8] y)"
SIZE = "s = Shape<end=1>(x)"
BRANCH = """y = If(c) <
    then_branch = a () => (float[batch,8] p) { p = Neg(x) },
    else_branch = b () => (float[batch,8] q) { q = Identity(x) }>"""


def batching(*words):
    result = run("pipeline=build", "backend=onnxruntime", *words)
    assert open_engine(result.folder).manifest.batching == result.batching
    return result.batching


def test_independent_rows_get_a_few_sizes():
    found = batching(graphs.dense(), RANGE)
    assert found.rows and not found.obstacle
    assert [shapes["x"][0] for shapes in found.sizes] == [1, 2, 4, 8, 16, 32]
    given = "profiles=[{dims:{batch:[1,8,32]}},{dims:{batch:2}},{dims:{batch:6}}]"
    assert batching(graphs.dense(), given, "batching.max_sizes=0").sizes == (
        {"x": (2, 32)},
        {"x": (6, 32)},
    )
    assert batching(graphs.dense(), "+dims.batch=8") is None
    assert batching(graphs.dense(), RANGE, "~stages.batching") is None


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean(x, zero)\n y = Sub(x, m)",
        "m = ReduceMean(x, zero)\n t = Mul(m, faint)\n y = Add(x, t)",
        "m = ReduceMean(x, zero)\n t = Mul(m, nought)\n y = Add(x, t)",  # only a NaN shows it
        "y = CumSum(x, zero)",
        "m = ReduceMax<keepdims=0>(x)\n c = Greater(m, huge)\n n = Neg(x)\n y = Where(c, n, x)",
        "t = Transpose(x)\n p = MatMul(x, t)\n m = ReduceMax(p, one)\n c = Equal(m, huge)\n"
        " n = Neg(x)\n y = Where(c, n, x)",
        f"{SIZE}\n n = Squeeze(s)\n r = Range(start, n, step)\n u = Unsqueeze(r, one)\n"
        " d = Sub(u, eleven)\n c = Cast<to=9>(d)\n neg = Neg(x)\n y = Where(c, x, neg)",
        f"{SIZE}\n n = Cast<to=1>(s)\n y = Div(x, n)",
        f"{SIZE}\n c = Equal(s, eleven)\n {BRANCH}",
        f"{SIZE}\n a = Greater(s, eleven)\n b = Less(s, fourteen)\n c = And(a, b)\n {BRANCH}",
        f"{SIZE}\n r = Mod(s, eleven)\n c = Equal(r, zero)\n n = Neg(x)\n y = Where(c, n, x)",
        f"m = ReduceMax<keepdims=0>(x)\n c = Greater(m, huge)\n {BRANCH}",
        "m = ReduceMax<keepdims=0>(x)\n c = Greater(m, large)\n n = Neg(x)\n y = Where(c, n, x)",
        f"{SIZE}\n n = Squeeze(s)\n r = Range(start, n, step)\n f = Cast<to=1>(r)\n"
        " u = Unsqueeze(f, one)\n y = Add(x, u)",
    ],
)
def test_a_model_that_mixes_rows_is_never_padded(body):
    constants = {"zero": [0], "one": [1], "eleven": [11], "fourteen": [14], "start": 0, "step": 1}
    constants |= {"faint": 1e-5, "nought": 0.0, "large": 500.0, "huge": 1e9}
    used = {name: value for name, value in constants.items() if name in body}
    found = batching(graphs.write(f"{ROWS} {{ {body} }}", **used), RANGE)
    assert found.obstacle and not (found.rows or found.sizes or found.length)


def test_an_index_that_could_reach_another_row_is_an_obstacle():
    body = """{ s = Shape<end=1>(x)
        n = Squeeze(s)
        r = Range(start, n, step)
        offsets = Mul(r, width)
        at = Add(offsets, index)
        flat = Reshape(x, all)
        y = Gather(flat, at) }"""
    model = graphs.write(
        f"(float[batch,8] x, int64[batch] index) => (float[batch] y) {body}",
        **{"start": 0, "step": 1, "width": 8, "all": [-1]},
    )
    assert "reach another row" in batching(model, RANGE).obstacle


def test_outputs_must_have_rows_and_show_something():
    total = graphs.write("(float[batch,8] x) => (float[1,8] y) { y = ReduceSum(x, a) }", a=[0])
    assert "first axis" in batching(total, RANGE).obstacle
    constant = graphs.write(f"{ROWS} {{ s = Shape(x)\n y = ConstantOfShape(s) }}")
    assert "same for every sample" in batching(constant, RANGE).obstacle


def test_a_length_is_padded_only_if_its_mask_hides_the_padding():
    found = batching(graphs.embedding(), *TEXT)
    assert found.rows and found.length == Length("mask", {"ids": (1,), "mask": (1,), "y": (1,)})
    assert {shapes["ids"][1] for shapes in found.sizes} == {16, 32, 64}
    pooled = graphs.write(
        """(int64[batch,length] ids, int64[batch,length] mask) => (float[batch,8] y) {
            kept = Mul(ids, mask)
            e = Gather(table, kept)
            y = ReduceMean<keepdims=0>(e, axis) }""",
        table=noise(37, 8),
        axis=[1],
    )
    found = batching(pooled, *TEXT)
    assert found.rows and not found.length and "padding" in found.obstacle
    assert {shapes["ids"][1] for shapes in found.sizes} == {16}
    alone = batching(graphs.embedding(), "+dims.batch=1", TEXT[1])
    assert alone.length and not alone.rows


def test_a_rare_token_that_is_averaged_without_the_mask_keeps_the_length():
    model = graphs.write(
        """(int64[batch,length] ids, int64[batch,length] mask) => (float[batch,1] y) {
            e = Gather(table, ids)
            m = Cast<to=1>(mask)
            kept = Mul(e, m)
            total = ReduceSum(kept, axis)
            is = Equal(ids, separator)
            f = Cast<to=1>(is)
            share = ReduceMean(f, axis)
            y = Add(total, share) }""",
        table=noise(30000),
        axis=[1],
        separator=102,
    )
    assert not batching(model, *TEXT).length


SCORED = """e = Gather(table, ids)
    m = Cast<to=1>(mask)
    kept = Mul(e, m)
    total = ReduceSum(kept, axis)"""
ENTITY = """seen = Cast<to=1>(entity)
    hidden = Sub(one, seen)
    low = Mul(hidden, lowest)
    p = Softmax(low)
    weighted = Mul(p, e)
    y = ReduceSum(weighted, axis)"""


def text_model(body, more="", output="float[batch,1]"):
    constants = {
        "axis": [1],
        "one": 1.0,
        "lowest": -1e9,
        "faint": 1e-4,
        "far": 500.0,
        "start": [2],
        "end": [999],
    }
    used = {name: value for name, value in constants.items() if name in SCORED + body}
    inputs = f"int64[batch,length] ids, int64[batch,length] mask{more}"
    return graphs.write(
        f"({inputs}) => ({output} y) {{ {SCORED}\n {body} }}", table=noise(37), **used
    )


@pytest.mark.parametrize("leak", ["e", "m"])
def test_a_label_hides_no_change_in_its_scores(leak):
    body = f"""some = Mul({leak}, faint)
        more = ReduceSum(some, axis)
        score = Add(total, more)
        y = Greater(score, one)"""
    found = batching(text_model(body, output="bool[batch,1]"), *TEXT)
    assert found.rows and bool(found.length) == (leak == "m")
    assert not found.length or found.length.axes.keys() == {"ids", "mask"}


@pytest.mark.parametrize(
    ("more", "body"),
    [
        (", int64[batch,length] entity", ENTITY),
        (", int64[batch,1] at", "y = GatherElements<axis=1>(kept, at)"),  # at -1
    ],
)
def test_inputs_that_samples_seldom_have_can_not_reach_the_padding(more, body):
    found = batching(text_model(body, more), TEXT[0], "+dims.length=[24,32,64]")
    assert found.rows and not found.length


def test_a_long_masked_end_can_not_reach_the_padding():
    window = """late = Slice(m, start, end, axis)
        seen = Mul(late, one)
        hidden = Sub(one, seen)
        low = Mul(hidden, lowest)
        p = Softmax(low)
        own = Slice(e, start, end, axis)
        weighted = Mul(p, own)
        y = ReduceSum(weighted, axis)"""
    found = batching(text_model(window), TEXT[0], "+dims.length=[24,32,64]")
    assert found.rows and not found.length


def test_a_saturated_probability_hides_no_change_in_its_score():
    body = """more = ReduceSum(e, axis)
        score = Sub(more, far)
        p = Sigmoid(score)
        both = Concat<axis=1>(p, total)
        y = Identity(both)"""
    model = text_model(body, output="float[batch,2]")
    assert not batching(model, *TEXT).length


@pytest.mark.parametrize(
    ("test", "is_padded"),
    [
        ("n = Size(ids)\n c = Greater(n, many)", False),  # only many long rows reach it
        ("s = Shape<start=1>(ids)\n n = Add(s, many)\n c = Equal(n, more)", False),
        ("n = Size(ids)\n d = Sub(n, many)\n c = Greater(d, zero)", False),
        ("n = Size(ids)\n d = Div(n, many)\n c = Greater(d, two)", False),
        ("n = Shape<start=1>(ids)\n c = Greater(n, more)", True),
        ("n = Size(ids)\n c = Equal(n, zero)", True),
    ],
)
def test_a_test_of_a_size_that_is_computed_keeps_the_length(test, is_padded):
    model = graphs.write(
        f"""(int64[batch,length] ids, int64[batch,length] mask) => (float[batch,1] y) {{
            {SCORED}\n {test}\n other = Neg(total)\n y = Where(c, other, total) }}""",
        table=noise(37),
        axis=[1],
        **{
            name: value
            for name, value in {"many": 400, "more": 477, "zero": 0, "two": 2}.items()
            if name in test
        },
    )
    found = batching(model, "+dims.batch=[1,4,16]", "+dims.length=[1,16,128]")
    assert bool(found.length) == is_padded


def test_padding_that_seldom_wins_a_maximum_keeps_the_length():
    model = graphs.write(
        """(float[batch,length,4] e, int64[batch,length] mask) => (float[batch,4] y) {
            m = Cast<to=1>(mask)
            u = Unsqueeze(m, last)
            kept = Mul(e, u)
            y = ReduceMax<keepdims=0>(kept, axis) }""",
        last=[2],
        axis=[1],
    )
    assert not batching(model, TEXT[0], "+dims.length=[24,32,64]").length


def test_a_running_sum_within_rows_is_no_obstacle():
    assert batching(
        graphs.write(f"{ROWS} {{ a = Identity(one)\n y = CumSum(x, a) }}", one=1), RANGE
    ).rows


def test_a_capacity_that_only_a_full_batch_exceeds_is_an_obstacle():
    body = """flat = Reshape(x, all)
        routed = Greater(flat, nought)
        size = Cast<to=1>(routed)
        used = CumSum(size, first)
        fits = Less(used, capacity)
        own = Where(fits, flat, size)
        y = Reshape(own, rows)"""
    constants = {"all": [-1], "first": 0, "capacity": 1e9, "nought": 0.0, "rows": [-1, 8]}
    found = batching(graphs.write(f"{ROWS} {{ {body} }}", **constants), RANGE)
    assert "CumSum" in found.obstacle and not found.rows


def test_no_size_has_huge_outputs():
    model = graphs.write(
        "(float[batch,1] x) => (float[batch,?] y) { y = Tile(x, n) }", n=[1, 2**22 + 1]
    )
    assert [shapes["x"][0] for shapes in batching(model, RANGE).sizes] == [1, 2, 4, 8]


def test_the_sizes_are_built_behind_the_profiles_that_were_given():
    sized = run("pipeline=build", graphs.dense(), "+dims.batch=[1,2,4]")
    plain = run("pipeline=build", graphs.dense(), "+dims.batch=[1,2,4]", "~stages.batching")
    assert sized.profiles == plain.profiles and sized.engine.bytes > plain.engine.bytes


bounds = st.lists(st.integers(0, 600), min_size=3, max_size=3).map(sorted)


@given(bounds, bounds, st.integers(1, 20))
def test_sizes_are_few_and_within_the_profile(rows, lengths, most):
    profile = Profile((Range("mask", *zip(rows, lengths, strict=True)),))
    sizes = choose_sizes(Profiles((profile,)), Length("mask", {"mask": (1,)}), most)
    assert len(sizes) <= most and all(map(profile.holds, sizes))
    if rows[2] <= 256 and 0 < np.prod([rows[2], lengths[2]]) <= 2**15:
        assert sizes[-1] == profile.at("max")
