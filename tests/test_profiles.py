import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphs
from conftest import RIGHT, refused, run
from trtflow import TrtflowError
from trtflow.artifacts import Tensor, spell_shapes
from trtflow.config.settings import ProfileSettings, Shapes
from trtflow.graph.profiles import parse_shapes, resolve

INPUTS = (
    Tensor(0, "a", "float32", (-1, 8), ("batch", None)),
    Tensor(1, "b", "float32", (-1, 8), ("batch", None)),
)
names = st.text("abc.:/_[]0é ", min_size=1, max_size=8).filter(lambda name: name == name.strip())
sizes = st.lists(st.integers(0, 2**62), max_size=4).map(tuple)


@given(st.dictionaries(names, sizes, max_size=3))
def test_spelled_shapes_read_back(shapes):
    assert parse_shapes(spell_shapes(shapes)) == shapes
    assert parse_shapes([spell_shapes({name: shape}) for name, shape in shapes.items()]) == shapes


@given(st.lists(st.integers(-2, 5), min_size=1, max_size=4))
def test_bounds_are_taken_exactly_when_ordered(bounds):
    try:
        profile = resolve(ProfileSettings(dims={"batch": bounds}), INPUTS)[0]
    except TrtflowError:
        assert len(bounds) != 3 or sorted(bounds) != bounds or min(bounds) < 0
    else:
        assert [profile.at(corner)["b"][0] for corner in ("min", "opt", "max")] == sorted(bounds)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"\+dims.batch=8"),
        ({"dims": {"bach": 1}}, 'Did you mean "batch"'),
        ({"dims": {"batch": [8, 4, 32]}}, "min 8 is greater than opt 4"),
        ({"dims": {"batch": [1, 8]}}, "opt is missing"),
        ({"dims": {"batch": 1.5}}, "whole numbers"),
        ({"dims": {"batch": 2**62}}, "2\\^63"),
        ({"shapes": Shapes(opt="a:4x8,b:2x8")}, "can't be both"),
        ({"shapes": Shapes(opt="a:4x8"), "dims": {"batch": 2}}, "can't be both"),
        ({"shapes": Shapes(opt="a:4x9")}, "fixed at 8"),
        ({"shapes": Shapes(opt="a:4")}, "has 2 axes"),
        ({"shapes": Shapes(opt="A:4x8")}, 'Did you mean "a"'),
        ({"shapes": Shapes(min="a:1x8", opt="a:4x8")}, "shapes.max"),
        ({"shapes": Shapes(opt="a=4x8")}, "cannot read"),
    ],
)
def test_inconsistencies(settings, message):
    with pytest.raises(TrtflowError, match=message):
        resolve(ProfileSettings(**settings), INPUTS)


def test_one_inputs_shape_sets_the_dimension_for_all_and_profiles_are_immutable():
    profile = resolve(ProfileSettings(shapes=Shapes(opt="a:4x8")), INPUTS)[0]
    assert profile["b"].max == (4, 8) and hash(profile)
    with pytest.raises(dataclasses.FrozenInstanceError):
        profile.extra_memory_target = 0


def test_several_profiles_are_read_back_from_the_builder():
    profiles = "profiles=[{dims:{batch:[1,2,4]}},{shapes:{opt:p:9x6},extra_memory_target:0.25}]"
    result = run(graphs.pair(), profiles)
    assert [(p["q"].max, p.extra_memory_target) for p in result.profiles] == [
        ((4, 6), 1),
        ((9, 6), 0.25),
    ]
    assert [(c.profile, c.corner) for c in result.validation.cases if c.corner] == [
        (0, "min"),
        (0, "opt"),
        (0, "max"),
        (1, "opt"),
    ]
    assert result.status == RIGHT


def test_shape_tensor_values_of_64_bits():
    assert "shapes.opt=size:1x1" in refused(graphs.stretch())
    words = ["shapes.min=size:1x4", "shapes.opt=size:2x4", f"shapes.max=size:{2**33}x4"]
    result = run("pipeline=build", graphs.stretch(), *words)
    assert result.network.inputs[1].is_shape_tensor and result.profiles[0]["size"].max == (2**33, 4)


def test_unnamed_dimensions_and_odd_names():
    model = graphs.write(
        '(float[?,4] "in.1", float[?,4] "a::b") => (float[?,4] y) { y = Add("in.1", "a::b") }'
    )
    assert "'shapes.opt=in.1:1x4,a::b:1x4'" in refused(model)
    for spelling in ("in.1:3x4,a::b:3x4", "[in.1:3x4,a::b:3x4]"):
        assert run(model, f"shapes.opt={spelling}").status == RIGHT
    assert "to_y" in refused(model, "shapes.opt=in.1:3x4,a::b:2x4")


@pytest.mark.parametrize("batch", ["[1,2,4]", "[1,1,4]"])
def test_a_size_baked_into_the_graph(batch):
    model = graphs.write(
        "(float[batch,2,3] x) => (float[batch,6] y) { y = Reshape(x, s) }", s=[1, 6]
    )
    message = refused(model, f"+dims.batch={batch}")
    assert message.startswith("profile:") and "to_y" in message
