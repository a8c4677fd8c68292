from dataclasses import replace
from pathlib import Path

from trtflow.artifacts import Context, Model, Network, Profiles, Settings, Tensor, spell_shapes
from trtflow.config.settings import ProfileSettings
from trtflow.graph.cached import versions
from trtflow.graph.profiles import Bounds, resolve
from trtflow.sources.models import DEMO
from trtflow.system.errors import TrtflowError, listed


def profile(model: Model, network: Network, settings: Settings, context: Context) -> Profiles:
    """Turn `dims`, `shapes` and `profiles` into ranges, and check them and the data."""
    common = ProfileSettings(settings.dims, settings.shapes)
    if model.uri == DEMO and not (settings.dims or settings.profiles or settings.shapes.opt):
        common = replace(common, dims={"batch": [1, 8, 32]})
    if settings.data:
        profiles = _with_data(model, network, common, settings, context)
    else:
        profiles = resolve(common, network.inputs, settings.profiles)
    context.cached(
        (network.path, profiles, versions()), lambda _: _check_graph(network.path, profiles)
    )
    return profiles


def _with_data(
    model: Model, network: Network, common: ProfileSettings, settings: Settings, context: Context
) -> Profiles:
    from trtflow.samples.cases import Cases, cases_for
    from trtflow.samples.data import data_of

    data = data_of(settings.data, context)

    def cases(profiles: Profiles) -> Cases:
        return cases_for(model, network.inputs, profiles, settings.sampling, context)

    def suggest(tensor: Tensor, axis: int) -> Bounds:
        unranged = cases(Profiles(()))
        sizes = sorted(record.inputs[tensor.name].shape[axis] for record in unranged.records())
        if unranged.axes.get(tensor.name) == axis:
            return 1, min(sizes[-1], 8), min(sizes[-1], 32)
        return sizes[0], sizes[len(sizes) // 2], sizes[-1]

    profiles = resolve(common, network.inputs, settings.profiles, suggest)
    # Reading every sample now means that bad data costs no build.
    context.cached((model, data, profiles), lambda _: sum(1 for _ in cases(profiles).real()))
    if data and (unused := data.unused(model)):
        outputs = listed(tensor.name for tensor in model.outputs)
        context.warn(f"data: not used: {listed(unused)}. Expected outputs are named {outputs}.")
    return profiles


def _check_graph(path: Path, profiles: Profiles) -> None:
    from trtflow.graph import io, shapes

    skeleton = io.skeleton(io.read(path))
    for corner in profiles.corners():
        values = {r.name: corner.shapes[r.name] for r in profiles[0].ranges if r.is_shape_tensor}
        if problem := shapes.contradiction(skeleton, corner.shapes, values):
            raise TrtflowError(
                f"the graph can't take {spell_shapes(corner.shapes)} ({corner}): {problem}.\n"
                "  A size is fixed inside it: use that size, or export it with the size dynamic."
            )
