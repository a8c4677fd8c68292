"""The team's own stage."""

from trtflow import TrtflowError
from trtflow.artifacts import Context, Engine


def size_gate(engine: Engine, context: Context, *, limit_mb: float) -> None:
    """Fail if the engine is too large to ship."""
    megabytes = engine.bytes / 1e6
    context.log_metric("megabytes", megabytes)
    if megabytes > limit_mb:
        raise TrtflowError(f"the engine takes {megabytes:.1f} MB, over {limit_mb:g}.")
