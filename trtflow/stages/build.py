from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from trtflow import backends
from trtflow.artifacts import Context, Model, Network, Plan, Profiles, Settings
from trtflow.backends.options import BuildOptions
from trtflow.flow import files
from trtflow.flow.errors import Shortage, TrtflowError
from trtflow.flow.typed import AnyCase, Size
from trtflow.graph.facts import content_hash, versions

Hardware = Annotated[Literal["ampere_plus", "same_compute_capability"], AnyCase]


def build(
    model: Model,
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
    timing_cache: Annotated[
        Path | None, "Standard TensorRT: the timing cache's file; by default one in the cache."
    ] = None,
    version_compatible: Annotated[
        bool | None, "Standard TensorRT: let later versions load it."
    ] = None,
    hardware_compatibility: Annotated[
        Hardware | None, "Standard TensorRT: ampere_plus or same_compute_capability."
    ] = None,
    dla_core: Annotated[
        int | None, Field(ge=0), "Standard TensorRT: build for this DLA core."
    ] = None,
    gpu_fallback: Annotated[
        bool | None, "With DLA: run what it lacks on the GPU; on unless false."
    ] = None,
    timeout: Annotated[float, Field(gt=0), "Seconds after which the builder is stopped."] = 14400,
) -> Plan:
    """Build the engine, in a process of its own."""
    backend = backends.choose(settings)
    options = BuildOptions(
        workspace=workspace,
        tf32=tf32,
        target_gpus=target_gpus or None,
        max_aux_streams=max_aux_streams,
        sparsity=sparsity,
        refit=refit,
        optimization_level=optimization_level,
        version_compatible=version_compatible or None,
        hardware_compatibility=hardware_compatibility,
        dla_core=dla_core,
        gpu_fallback=gpu_fallback,
        timing_cache=timing_cache and timing_cache.absolute(),
        timeout=timeout,
    )
    target = backend.target(options)
    if dla_core is not None and network.precision not in ("fp16", "int8"):
        raise TrtflowError("DLA computes in fp16 or int8. Ask for one:  precision=fp16")
    if tf32 is False and backend.library.name == "rtx":
        context.warn(
            "build.tf32=false is set, but on an H100 TensorRT-RTX 1.6 rounds to TF32 regardless."
        )
    may_cut = settings.partition.enabled and settings.backend == "tensorrt"

    def make(folder: Path) -> Plan:
        try:
            return backend.build(network.path, profiles, options, folder, context)
        except TrtflowError as error:
            if not may_cut or isinstance(error, Shortage):
                raise
            from trtflow.partitioning import build_in_parts

            return build_in_parts(
                error, model, network, profiles, options, settings, folder, context
            )

    key = (content_hash(network.path, context), profiles, options, backend.fingerprint(), target)
    plan = context.cached((key, may_cut and _seams_key(settings, context)), make)
    for dumped in plan.path.parent.glob("subgraph_*") if plan.partition else ():
        files.copy(dumped, context.folder / "subgraphs" / dumped.name)
    return plan


def _seams_key(settings: Settings, context: Context) -> object:
    """The ranges at a partition's cuts come from running the samples."""
    from trtflow.measure.data import data_of

    samples = (data_of(settings, context), settings.for_building().data_part, settings.seed)
    return settings.partition, samples, versions()
