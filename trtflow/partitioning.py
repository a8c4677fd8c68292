"""From a build that TensorRT refused to a partitioned one."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from trtflow import backends
from trtflow.artifacts import Context, Corner, Model, Network, Plan, Profiles, Settings
from trtflow.backends.options import BuildOptions, Unsupported
from trtflow.backends.partitioner import Partitioner
from trtflow.flow.errors import TrtflowError
from trtflow.measure.cases import cases_for
from trtflow.measure.data import Arrays


def build_in_parts(
    refusal: TrtflowError,
    model: Model,
    network: Network,
    profiles: Profiles,
    options: BuildOptions,
    settings: Settings,
    folder: Path,
    context: Context,
) -> Plan:
    if network.precision in ("bf16", "fp8"):
        raise TrtflowError(
            f"ONNX Runtime's CPU provider can't take part in {network.precision}: {refusal}"
        )
    cases = cases_for(model, network.inputs, profiles, settings.for_building(), context)

    def samples(corner: Corner) -> Iterator[Arrays]:
        """Several at each corner, which shows the sizes that depend on the data."""
        real = (case for case in itertools.islice(cases.real(), 16) if case.shapes == corner.shapes)
        for case in (
            *itertools.islice(real, 4),
            cases.generated(corner, 2),
            cases.generated(corner, 3),
        ):
            yield case.inputs

    named = refusal.refusals if isinstance(refusal, Unsupported) else []
    partitioner = Partitioner(
        backends.choose(settings), network.path, profiles, options, samples, context
    )
    return partitioner.build({each.node: each.reason for each in named}, settings.partition, folder)
