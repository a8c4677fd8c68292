"""The rewrites that a run gets, and its rewritten graph, from the cache where it has it."""

from collections.abc import Iterable
from pathlib import Path

from trtflow import backends
from trtflow.artifacts import Context, Network, Optimization, Profiles, Settings
from trtflow.graph.cached import content_hash, list_weights_beside, versions
from trtflow.optimize import catalog


def defaults(settings: Settings, profiles: Profiles) -> tuple[str, ...]:
    """None has been measured on a partitioned engine."""
    if settings.partition.enabled:
        return ()
    smallest = [span.min for profile in profiles for span in profile.ranges]
    images = min((shape[0] for shape in smallest if len(shape) == 4), default=0)
    names = backends.create(settings.backend, settings.machine).rewrites(settings.precision)
    return tuple(name for name in names if images >= catalog.REWRITES[name].fewest_images)


def rewritten(
    network: Network, names: Iterable[str], precision: str, context: Context
) -> tuple[Path, Optimization] | None:
    """None if none of these rewrites suits the precision and matches the graph."""
    chosen = catalog.usable(names, precision, network.operators)

    def make(folder: Path) -> tuple[Path, Optimization] | None:
        from trtflow.optimize import rewriting

        path = folder / "optimized.onnx"
        optimization = rewriting.optimize(network.path, path, chosen)
        return (path, optimization) if optimization else None

    key = (content_hash(network.path, context), chosen, versions())
    if found := context.cached(key, make) if chosen else None:
        list_weights_beside(found[0], context)
    return found
