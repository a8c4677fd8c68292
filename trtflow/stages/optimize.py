import importlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from trtflow import backends
from trtflow.artifacts import Context, Model, Network, Profiles, Settings, Skipped
from trtflow.config.precisions import FP32
from trtflow.flow.stage import with_head_start
from trtflow.graph.cached import content_hash, for_next_stage, versions
from trtflow.optimize import catalog
from trtflow.optimize.cached import defaults, rewritten
from trtflow.system.errors import CannotRun, listed


def _import_the_rewriter(settings: Settings) -> Iterator[None]:
    if backends.create(settings.backend, settings.machine).rewrites(settings.precision):
        importlib.import_module("trtflow.optimize.rewriting")
        yield


@with_head_start(_import_the_rewriter)
def optimize(
    model: Model,
    network: Network,
    profiles: Profiles,
    settings: Settings,
    context: Context,
    *,
    rewrites: Annotated[
        tuple[catalog.RewriteName, ...] | None,
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        "The rewrites to apply; by default those that were measured to gain with this library and precision.",
    ] = None,
) -> Network:
    """Rewrite the graph into a form that runs faster."""
    precision = settings.precision
    if network.precision != FP32:
        raise Skipped(f"the model is already {network.precision}")
    names = defaults(settings, profiles) if rewrites is None else rewrites
    if not names:
        raise Skipped("no rewrite is a default here" if rewrites is None else "none is listed")
    found = rewritten(network, names, precision, context)
    applied = list(found[1].rewrites) if found else []
    for name in (name for name in rewrites or () if name not in applied):
        reason = catalog.REWRITES[name].obstacle(precision)
        why = f"{name} is left out, as {reason}" if reason else f"nothing matches {name}"
        context.warn(f"optimize.rewrites: {why}.")
    inexact = catalog.inexact(applied) if rewrites is None else []
    if found and inexact and (harm := _harm(model, network, found[0], profiles, settings, context)):
        context.warn(f"optimize: {listed(inexact)} is left out, as {harm}")
        found = rewritten(network, set(names) - set(inexact), precision, context)
    if not found:
        raise Skipped("no rewrite matches")
    path, optimization = for_next_stage(found[0], context), found[1]
    sha256 = content_hash(path, context)
    return replace(network, path=path, sha256=sha256, optimization=optimization)


def _harm(
    model: Model,
    network: Network,
    rewritten: Path,
    profiles: Profiles,
    settings: Settings,
    context: Context,
) -> str | None:
    """Why the rewritten graph can't stand in for the network."""
    from trtflow.measure.deviation import deviation
    from trtflow.precision.calibration import Calibration
    from trtflow.samples.cases import cases_for

    cases = cases_for(model, network.inputs, profiles, settings.sampling, context, building=True)
    calls = Calibration(cases, ("normal",)).a_few()
    graphs = [content_hash(path, context) for path in (network.path, rewritten)]
    try:
        error = context.cached(
            (graphs, calls, versions()), lambda _: deviation(network.path, rewritten, calls)
        )
    except CannotRun as problem:
        return str(problem)
    is_small = error <= catalog.most_deviation(settings.precision)
    return None if is_small else f"it moves this model's outputs by {error:.2g}."
