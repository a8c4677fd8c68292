"""What a trial can differ in, and the shapes at which it is timed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from trtflow.artifacts import Profile, Profiles, Shape, Tensor, spell_shapes
from trtflow.config.settings import ProfileSettings, Shapes
from trtflow.flow.digest import digest
from trtflow.graph.profiles import resolve
from trtflow.system.errors import TrtflowError

if TYPE_CHECKING:
    from trtflow.samples.cases import Cases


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
    rewrites: tuple[str, ...] | None = None
    """None for the default ones."""
    left_out: tuple[str, ...] = ()
    """The rewrites that match the model and are not among those, for its name."""
    calibration: str | None = None

    @property
    def name(self) -> str:
        parts = [self.precision]
        if self.one_shapes:
            parts.append("one-shape profiles")
        if self.rewrites == ():
            parts.append("no rewrites")
        elif self.rewrites:
            but = f" but {' and '.join(self.left_out)}" if self.left_out else ""
            parts.append(f"all rewrites{but}")
        if self.calibration:
            parts.append(f"{self.calibration} calibration")
        if self.fp32_sums:
            parts.append("fp32 sums")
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
        asked = ProfileSettings(
            dims=each.dims if each.shapes else dims | each.dims, shapes=Shapes(opt=each.shapes)
        )
        shapes = resolve(asked, inputs)[0].at("opt")
        if not profiles.holds(shapes):
            raise TrtflowError(f"tune.traffic: no profile holds {spell_shapes(shapes)}.")
        targets.append(Target(shapes, each.weight))
    return targets


def one_shape_profiles(profiles: Profiles, targets: Sequence[Target]) -> list[Profile]:
    """For the targets that don't have one already."""
    return profiles.lacking(target.shapes for target in targets)


def can_screen(cases: "Cases") -> bool:
    """Whether one-shape profiles hold every sample: there is no data, or only the batch varies."""
    if not cases.data:
        return True
    first, *others = cases.profiles
    return not others and all(
        low == high or axis == cases.axes.get(span.name)
        for span in first.ranges
        for axis, (low, high) in enumerate(zip(span.min, span.max, strict=True))
    )
