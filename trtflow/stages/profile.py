from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtflow.artifacts import (
    Context,
    Model,
    Network,
    Profiles,
    Settings,
    Tensor,
    Validation,
)
from trtflow.config.settings import ProfileSettings
from trtflow.flow.runner import Invocation
from trtflow.graph.cached import versions
from trtflow.graph.profiles import Bounds, dims_override, resolve
from trtflow.measure.budget import ACCURACY
from trtflow.sources.models import DEMO
from trtflow.sources.pytorch.source import Source, source_of
from trtflow.system.errors import listed

if TYPE_CHECKING:
    from trtflow.samples.cases import Cases


def profile(
    model: Model,
    network: Network,
    settings: Settings,
    context: Context,
    invocation: Invocation | None = None,
) -> Profiles:
    """Turn `dims`, `shapes` and `profiles` into ranges, and check the graph and the data at them."""

    def cases(profiles: Profiles) -> "Cases":
        from trtflow.samples.cases import cases_for

        return cases_for(model, network.inputs, profiles, settings.sampling, context)

    def suggest(tensor: Tensor, axis: int) -> Bounds | None:
        from trtflow.samples import ranges

        return ranges.seen(cases(Profiles(())), tensor, axis) if settings.data else None

    def choose(tensor: Tensor, axis: int) -> Bounds | None:
        if not source:
            return None
        from trtflow.samples import ranges

        dim = str(tensor.dims[axis])
        bounds = source.usual_range(dim)
        if settings.data and not bounds:
            bounds = ranges.chosen(cases(Profiles(())), tensor, axis)
        if bounds:
            bounds = source.export(context).within_limits(dim, bounds)
            chosen[dim] = dims_override(dim, bounds)
        return bounds

    source: Source | None = None
    if model.is_derived and settings.model:
        source = source_of(settings.model, settings.sourcing, context)
    common = ProfileSettings(settings.dims, settings.shapes)
    if model.uri == DEMO and not (settings.dims or settings.profiles or settings.shapes.opt):
        common = replace(common, dims={"batch": [1, 8, 32]})
    chosen: dict[str, str] = {}
    profiles = resolve(common, network.inputs, settings.profiles, suggest, choose)
    if chosen:
        context.note(f"ranges that were chosen:  {' '.join(chosen.values())}")
    if settings.data:
        scores = invocation and invocation.stages.setting(Validation, "score")
        _check_data(cases(profiles), context, uses_all=bool({*(scores or ())} - {ACCURACY}))
    if source and context.data_part != "search":  # the tuning run has done this for its trials
        from trtflow.sources.pytorch import checking

        checking.check(source, cases(profiles), context)
    context.extras.stop()

    def check(_: Path) -> None:
        from trtflow.graph.fitting import require_fit

        require_fit(network.path, network.inputs, profiles, None if settings.profiles else common)

    context.cached((network.path, profiles, versions()), check)
    return profiles


def _check_data(cases: "Cases", context: Context, *, uses_all: bool) -> None:
    """Reading every sample now means that bad data costs no build."""
    model, data = cases.model, cases.data
    assert data is not None

    def read(_: Path) -> str | None:
        for _case in cases.real():
            pass
        return data.reader.what_was_cut(cases.profiles) if data.reader else None

    if cut := context.cached((model, data, cases.profiles), read):
        context.warn(f"data: {cut}")
    if not uses_all and (unused := data.unused(model)):
        outputs = listed(tensor.name for tensor in model.outputs)
        context.warn(f"data: not used: {listed(unused)}. Expected outputs are named {outputs}.")
