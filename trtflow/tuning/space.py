"""What a trial can differ in, and the config that builds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from trtflow.artifacts import CORNERS, Profile, Profiles, Range, Shape, Tensor, spell_shapes
from trtflow.entry.pipelines import Tree, merge
from trtflow.flow.digest import digest
from trtflow.flow.errors import TrtflowError
from trtflow.graph.profiles import resolve
from trtflow.graph.request import QUANTIZED, default_around
from trtflow.settings import Settings, Shapes


@dataclass(frozen=True)
class Traffic:
    dims: dict[str, Any] = field(default_factory=dict)
    shapes: Annotated[str | None, "As shapes.opt."] = None
    weight: Annotated[float, Field(gt=0)] = 1.0


@dataclass(frozen=True)
class Target:
    """Shapes that matter, and how much."""

    shapes: dict[str, Shape]
    weight: float = 1.0


@dataclass(frozen=True)
class Candidate:
    precision: str
    one_shapes: bool
    kept: tuple[str, ...] = ()
    fp32_sums: bool = False
    build: tuple[tuple[str, Any], ...] = ()

    @property
    def name(self) -> str:
        parts = [
            self.precision,
            *["one-shape profiles"] * self.one_shapes,
            *["fp32 sums"] * self.fp32_sums,
        ]
        if self.kept:
            nodes = f"{len(self.kept)} node{'s' * (len(self.kept) > 1)}"
            parts.append(f"{nodes} higher ({digest(self.kept)[:4]})")
        return ", ".join([*parts, *(f"{key}={str(value).lower()}" for key, value in self.build)])

    def with_build(self, **settings: Any) -> "Candidate":
        return replace(self, build=tuple((dict(self.build) | settings).items()))


def targets_of(
    profiles: Profiles, traffic: Sequence[Traffic], inputs: Sequence[Tensor]
) -> list[Target]:
    if not traffic:
        distinct = {spell_shapes(corner.shapes): corner.shapes for corner in profiles.corners()}
        return [Target(shapes) for shapes in distinct.values()]
    usual = profiles[0].at("opt")
    dims = {
        dim: size
        for tensor in inputs
        for dim, size in zip(tensor.dims, usual[tensor.name], strict=False)
        if dim
    }
    targets = []
    for each in traffic:
        asked = Settings(
            dims=each.dims if each.shapes else dims | each.dims, shapes=Shapes(opt=each.shapes)
        )
        shapes = resolve(asked, inputs)[0].at("opt")
        if not profiles.holds(shapes):
            raise TrtflowError(f"tune.traffic: no profile holds {spell_shapes(shapes)}.")
        targets.append(Target(shapes, each.weight))
    return targets


def one_shape_profiles(profiles: Profiles, targets: Sequence[Target]) -> list[Profile]:
    """For the targets that don't have one already."""
    present = [profile.at("opt") for profile in profiles if profile.is_one_shape]
    return [
        Profile(tuple(Range(name, shape, shape, shape) for name, shape in target.shapes.items()))
        for target in targets
        if target.shapes not in present
    ]


def config_of(
    candidate: Candidate, base: Tree, profiles: Profiles, targets: Sequence[Target]
) -> Tree:
    """`base` is the tuning run's own config without its tune stage."""
    every = [*profiles, *(one_shape_profiles(profiles, targets) if candidate.one_shapes else ())]
    around = base["stages"]["convert"]["around"] or default_around(base["backend"])
    pin = around if candidate.precision in QUANTIZED else "fp32"
    stages: Mapping[str, Any] = {
        "convert": {pin: [*base["stages"]["convert"][pin], *candidate.kept]}
        | ({"fp32_sums": True} if candidate.fp32_sums else {}),
        "build": dict(candidate.build),
        "benchmark": {"shapes": [spell_shapes(target.shapes) for target in targets]},
    }
    return merge(base, {"precision": candidate.precision, "stages": stages}) | {
        "dims": {},
        "shapes": {},
        "profiles": [_spelled(profile) for profile in every],
    }


def _spelled(profile: Profile) -> Tree:
    corners = ("opt",) if profile.is_one_shape else CORNERS
    shapes = {corner: spell_shapes(profile.at(corner)) for corner in corners}
    return {"shapes": shapes, "extra_memory_target": profile.extra_memory_target}
