from typing import Annotated

from pydantic import Field

from trtflow.artifacts import Batching, Context, Model, Network, Profiles, Settings
from trtflow.graph.cached import versions


def batching(
    model: Model,
    network: Network,
    profiles: Profiles,
    settings: Settings,
    context: Context,
    *,
    max_sizes: Annotated[
        int,
        Field(ge=0, le=64),
        "How many sizes to add for calls to be padded up to. Each takes time to build.",
    ] = 12,
) -> Batching | None:
    """Test whether calls can be padded and merged, and choose the sizes that they are padded to."""
    is_fixed = len(profiles) == 1 and profiles[0].is_one_shape
    if is_fixed or context.data_part == "search":  # a tuning trial serves no callers
        return None
    from trtflow.samples.data import data_of

    def prove(_: object) -> Batching:
        from trtflow.measure.independence import find_batching
        from trtflow.samples.cases import cases_for

        cases = cases_for(
            model, network.inputs, profiles, settings.sampling, context, building=True
        )
        return find_batching(cases, max_sizes, context)

    samples = (data_of(settings.sampling, model, context), context.data_part, settings.seed)
    return context.cached(
        (model.sha256, network.inputs, profiles, samples, max_sizes, versions()), prove
    )
