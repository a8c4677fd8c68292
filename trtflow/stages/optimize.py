from dataclasses import replace
from pathlib import Path
from typing import Annotated

from trtflow import backends
from trtflow.artifacts import Context, Model, Network, Optimization, Profiles, Settings, Skipped
from trtflow.config.precisions import FP32
from trtflow.graph.cached import content_hash, versions
from trtflow.optimize import catalog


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
    is_asked = rewrites is not None
    if rewrites is None:
        backend = backends.create(settings.backend, settings.machine)
        rewrites = () if settings.partition.enabled else backend.rewrites(precision)
    source = (content_hash(network.path, context), versions())

    def rewritten(chosen: list[catalog.Rewrite]) -> tuple[Path, Optimization]:
        external = precision != FP32  # the conversion then reads only the weights that it needs

        def make(folder: Path) -> tuple[Path, Optimization | None]:
            from trtflow.optimize import rewriting

            path = folder / "optimized.onnx"
            return path, rewriting.optimize(network.path, path, chosen, external=external)

        found = context.cached((source, chosen, external), make) if chosen else None
        if not (found and found[1]):
            raise Skipped("no rewrite applies")
        return found[0], found[1]

    chosen = catalog.usable(rewrites, precision, network.operators)
    path, optimization = rewritten(chosen)
    inexact = catalog.inexact(optimization.rewrites)
    if inexact and not is_asked:
        error = _deviation(model, network, path, profiles, settings, context)
        if not error <= catalog.most_deviation(precision):
            context.warn(
                f"optimize: {', '.join(inexact)} is left out, as it moves this model's outputs by {error:.2g}."
            )
            path, optimization = rewritten([row for row in chosen if row.is_exact])
    sha256 = content_hash(path, context)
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
    inputs, _ = next(iter(Calibration(cases, ("normal",))))
    graphs = [content_hash(path, context) for path in (network.path, rewritten)]
    return context.cached(
        (graphs, inputs, versions()), lambda _: deviation(network.path, rewritten, inputs)
    )
