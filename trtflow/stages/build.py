from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from trtflow import backends
from trtflow.artifacts import Batching, Context, Model, Network, Plan, Profiles, Settings
from trtflow.backends.options import BuildOptions, Unsupported
from trtflow.config.precisions import precision_named
from trtflow.graph.cached import content_hash, versions
from trtflow.system import files
from trtflow.system.errors import OutOfResources, TransientError, TrtflowError


def build(
    model: Model,
    network: Network,
    profiles: Profiles,
    settings: Settings,
    context: Context,
    batching: Batching | None = None,
    **options: Annotated[Any, BuildOptions],
) -> Plan:
    """Build the engine, in a process of its own."""
    backend, asked = backends.create(settings.backend, settings.machine), BuildOptions(**options)
    target = backend.check(asked, network.precision, context)
    may_cut = settings.partition.enabled and backend.can_partition
    every = profiles
    if batching and backend.compiles_at_load(backend.library):
        # The user's profiles keep their numbers, and one for each size follows.
        every = Profiles((*profiles, *profiles.lacking(batching.within(profiles).sizes)))

    def make(folder: Path) -> Plan:
        try:
            plan = backend.build(network.path, every, asked, folder, context)
            return replace(plan, profiles=Profiles(plan.profiles.items[: len(profiles)]))
        except TrtflowError as error:
            if isinstance(error, OutOfResources) or not (may_cut or network.optimization):
                raise
            if not may_cut:
                kind = TransientError if isinstance(error, TransientError) else TrtflowError
                raise kind(
                    f"{error}\n  To rule out the rewrites:  'optimize.rewrites=[]'"
                ) from None
            return in_parts(error, folder)

    def in_parts(error: TrtflowError, folder: Path) -> Plan:
        from trtflow.partition.partitioner import Partitioner
        from trtflow.samples.cases import cases_for

        if not precision_named(network.precision).on_cpu:
            raise TrtflowError(
                f"ONNX Runtime's CPU provider can't take part in {network.precision}: {error}"
            )
        refusals = error.refusals if isinstance(error, Unsupported) else []
        cases = cases_for(
            model, network.inputs, profiles, settings.sampling, context, building=True
        )
        partitioner = Partitioner(backend, network.path, cases, asked, context)
        return partitioner.build({r.node: r.reason for r in refusals}, settings.partition, folder)

    key = [content_hash(network.path, context), profiles, every, asked, target]
    key += [backend.library, backend.fingerprint()]
    if may_cut:  # the ranges at the cuts come from running the samples
        from trtflow.samples.data import data_of

        samples = (
            data_of(settings.sampling, model, context),
            context.data_part == "all",
            settings.seed,
        )
        key += [settings.partition, samples, versions()]
    plan = context.cached(key, make)
    for dumped in plan.path.parent.glob("subgraph_*") if plan.partition else ():
        files.copy(dumped, context.folder / "subgraphs" / dumped.name)
    return plan
