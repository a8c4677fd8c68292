"""The rewrites that a run gets, and its rewritten graph, from the cache where it has it."""

from collections.abc import Iterable
from pathlib import Path

from trtflow import backends
from trtflow.artifacts import Context, Network, Optimization, Settings
from trtflow.graph.cached import content_hash, versions
from trtflow.optimize import catalog


def defaults(settings: Settings) -> tuple[str, ...]:
    """None has been measured on a partitioned engine."""
    backend = backends.create(settings.backend, settings.machine)
    return () if settings.partition.enabled else backend.rewrites(settings.precision)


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
    return context.cached(key, make) if chosen else None
