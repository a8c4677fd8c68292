from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from trtflow import backends
from trtflow.artifacts import Batching, Context, Model, Network, Plan, Profiles, Settings
from trtflow.backends.options import BuildOptions, CannotBuild, Refusal
from trtflow.graph.cached import content_hash, versions
from trtflow.partition import advice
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

    def attempt(chosen: BuildOptions, folder: Path | None = None) -> Plan:
        folder = folder or context.cache.new_folder()
        plan = backend.build(network.path, every, chosen, folder, context)
        return replace(plan, profiles=Profiles(plan.profiles.items[: len(profiles)]))

    def make(folder: Path) -> Plan:
        try:
            return attempt(asked, folder)
        except OutOfResources:
            raise
        except TrtflowError as error:
            failure = error
        if smaller := advice.for_sizes(str(failure), network.inputs, profiles):
            raise TrtflowError(f"{failure}\n  {smaller}")
        refusals = failure.refusals if isinstance(failure, CannotBuild) else ()
        converted, remedies = network.conversion is not None, []
        if isinstance(failure, CannotBuild) and backend.builds_quickly:
            if blamed := advice.for_settings(asked, attempt):
                raise TrtflowError(f"{failure}\n  {blamed}")
        elif isinstance(failure, CannotBuild) and asked.given():
            remedies.append(f"To rule out the settings:  {advice.unset(list(asked.given()))}")
        if may_cut:
            obstacle = advice.obstacle_to_partitioning(
                network.path, refusals, backend, context, converted=converted
            )
            if not obstacle:
                return in_parts(refusals, folder)
            remedies.append(obstacle)
        elif isinstance(failure, CannotBuild):
            remedies.append(
                advice.for_graph(network.path, refusals, backend, context, converted=converted)
            )
        if network.optimization:
            remedies.append("To rule out the rewrites:  'optimize.rewrites=[]'")
        kind = TransientError if isinstance(failure, TransientError) else TrtflowError
        raise kind("\n  ".join([str(failure), *remedies]))

    def in_parts(refusals: Sequence[Refusal], folder: Path) -> Plan:
        from trtflow.partition.partitioner import Partitioner
        from trtflow.samples.cases import cases_for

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
    for remark in backend.remarks(plan):
        context.warn(remark)
    for dumped in plan.path.parent.glob("subgraph_*") if plan.partition else ():
        files.copy(dumped, context.folder / "subgraphs" / dumped.name)
    return plan
