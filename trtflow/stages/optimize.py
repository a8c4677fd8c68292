from dataclasses import replace
from pathlib import Path
from typing import Annotated

from trtflow.artifacts import Context, Model, Network, Profiles, Settings, Skipped
from trtflow.config.precisions import FP32
from trtflow.graph.cached import content_hash, facts_of, versions
from trtflow.optimize import catalog
from trtflow.optimize.cached import defaults, rewritten
from trtflow.system import files
from trtflow.system.errors import listed


def optimize(
    model: Model,
    network: Network,
    profiles: Profiles,
    settings: Settings,
    context: Context,
    *,
    rewrites: Annotated[
        tuple[catalog.RewriteName, ...] | None,
        "The rewrites to apply; by default those that were measured to gain with this library and precision.",
    ] = None,
) -> Network:
    """Rewrite the graph into a form that gives the same answers and runs faster."""
    precision = settings.precision
    if network.precision != FP32:
        raise Skipped(f"the model is already {network.precision}")
    for name in rewrites or ():
        if obstacle := catalog.REWRITES[name].obstacle(precision):
            context.warn(f"optimize.rewrites: {name} is left out, as {obstacle}.")
    names = defaults(settings) if rewrites is None else rewrites
    found = rewritten(network, names, precision, context)
    if found and rewrites is None and (inexact := catalog.inexact(found[1].rewrites)):
        error = _deviation(model, network, found[0], profiles, settings, context)
        if not error <= catalog.most_deviation(precision):
            context.warn(
                f"optimize: {listed(inexact)} is left out, as it moves this model's outputs by {error:.2g}."
            )
            found = rewritten(network, set(names) - set(inexact), precision, context)
    if not found:
        raise Skipped("no rewrite applies")
    path, optimization = found
    sha256 = content_hash(path, context)
    if weights := facts_of(path, context).weights:
        # A user's stage may come next, and onnx.load refuses weights that are the cache's links.
        folder = context.cache.new_folder()
        for name in (path.name, *weights):
            files.copy(path.with_name(name), folder / name)
        path = folder / path.name
    return replace(network, path=path, sha256=sha256, optimization=optimization)


def _deviation(
    model: Model,
    network: Network,
    rewritten: Path,
    profiles: Profiles,
    settings: Settings,
    context: Context,
) -> float:
    from trtflow.measure.deviation import deviation
    from trtflow.precision.calibration import Calibration
    from trtflow.samples.cases import cases_for

    cases = cases_for(model, network.inputs, profiles, settings.sampling, context, building=True)
    calls = Calibration(cases, ("normal",)).a_few()
    graphs = [content_hash(path, context) for path in (network.path, rewritten)]
    return context.cached(
        (graphs, calls, versions()), lambda _: deviation(network.path, rewritten, calls)
    )
