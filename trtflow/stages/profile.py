import math
from dataclasses import replace
from pathlib import Path

from trtflow import lookup
from trtflow.artifacts import Context, Model, Network, Profiles, Settings, Tensor, spell_shapes
from trtflow.flow.errors import TrtflowError, listed
from trtflow.flow.runner import Invocation
from trtflow.graph.facts import versions
from trtflow.graph.profiles import Bounds, resolve, shapes_within

_COPIES = 8  # of a call's arrays, that generating, running and comparing hold at once


def profile(
    model: Model, network: Network, settings: Settings, invocation: Invocation, context: Context
) -> Profiles:
    """Turn `dims`, `shapes` and `profiles` into ranges, and check them and the data."""
    if model.uri == lookup.DEMO and not (settings.dims or settings.profiles or settings.shapes.opt):
        settings = replace(settings, dims={"batch": [1, 8, 32]})
    if not settings.data:
        profiles = resolve(settings, network.inputs)
    else:
        profiles = _with_data(model, network, settings, context)
    stages = invocation.config["stages"]
    if stages.get("validate"):
        _check_memory(network, profiles)
    if timed := (stages.get("benchmark") or {}).get("shapes"):  # a slip in these costs no build
        shapes_within(profiles, [timed] if isinstance(timed, str) else timed)
    context.cached(
        (network.path, profiles, versions()), lambda _: _check_graph(network.path, profiles)
    )
    return profiles


def _check_memory(network: Network, profiles: Profiles) -> None:
    """Only where the graph will be run: an engine that is just built may have any range."""
    import psutil

    memory = psutil.virtual_memory().total
    for corner in profiles.corners(("max",)):
        data = [tensor for tensor in network.inputs if not tensor.is_shape_tensor]
        size = sum(4 * math.prod(corner.shapes[tensor.name]) for tensor in data)
        if size > memory / _COPIES:
            raise TrtflowError(
                f"the inputs at {spell_shapes(corner.shapes)} take {size / 1e9:,.0f} GB, over an eighth"
                " of this machine's memory.\n  Lower the max, or only build:  pipeline=build"
            )


def _with_data(model: Model, network: Network, settings: Settings, context: Context) -> Profiles:
    from trtflow.measure.cases import Cases, cases_for
    from trtflow.measure.data import data_of

    data = data_of(settings, context)

    def cases(profiles: Profiles) -> Cases:
        return cases_for(model, network.inputs, profiles, settings, context)

    def suggest(tensor: Tensor, axis: int) -> Bounds:
        unranged = cases(Profiles(()))
        sizes = sorted(record.inputs[tensor.name].shape[axis] for record in unranged.records())
        if unranged.axes.get(tensor.name) == axis:
            return 1, min(sizes[-1], 8), min(sizes[-1], 32)
        return sizes[0], sizes[len(sizes) // 2], sizes[-1]

    profiles = resolve(settings, network.inputs, suggest)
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
