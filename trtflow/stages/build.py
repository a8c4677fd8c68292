from pathlib import Path
from typing import Annotated

from pydantic import Field

from trtflow import backends
from trtflow.artifacts import Context, Network, Plan, Profiles, Settings
from trtflow.backends.options import BuildOptions
from trtflow.flow.typed import AnyCase, Size
from trtflow.graph.facts import content_hash


def build(
    network: Network,
    profiles: Profiles,
    settings: Settings,
    context: Context,
    *,
    workspace: Annotated[Size | None, "Limit of a layer's scratch memory, such as 4GiB."] = None,
    tf32: Annotated[bool | None, "Let fp32 products round to TF32; on unless false."] = None,
    target_gpus: Annotated[
        tuple[Annotated[str, AnyCase], ...], "RTX: GPUs such as [sm86,sm89] or current; else any."
    ] = (),
    max_aux_streams: Annotated[int | None, Field(ge=0), "Streams for layers in parallel."] = None,
    sparsity: Annotated[bool | None, "Use kernels for 2:4 sparse weights."] = None,
    refit: Annotated[bool | None, "Let the engine's weights be replaced later."] = None,
    optimization_level: Annotated[
        int | None, Field(ge=0, le=5), "Standard TensorRT: search effort, 0 to 5."
    ] = None,
    timeout: Annotated[float, Field(gt=0), "Seconds after which the builder is stopped."] = 14400,
) -> Plan:
    """Build the engine, in a process of its own."""
    backend = backends.choose(settings)
    options = BuildOptions(
        workspace,
        tf32,
        target_gpus or None,
        max_aux_streams,
        sparsity,
        refit,
        optimization_level,
        timeout,
    )

    def make(folder: Path) -> Plan:
        return backend.build(network.path, profiles, options, folder, context)

    graph = content_hash(network.path, context)
    return context.cached(
        (graph, profiles, options, backend.library, backend.target(options)), make
    )
