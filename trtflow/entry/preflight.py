"""Refusing, before any work, settings that are each valid but can't end well together."""

import re
from collections.abc import Sequence

from trtflow.artifacts import Engine, Network, Validation
from trtflow.encryption import cipher_for
from trtflow.flow.errors import TrtflowError
from trtflow.flow.stage import Stage
from trtflow.graph.request import QUANTIZED
from trtflow.measure.budget import BUILT_IN_METRICS
from trtflow.settings import Settings


def preflight(settings: Settings, stages: Sequence[Stage]) -> None:
    given = [kind for stage in stages for kind in stage.gives]
    builds = Network in given and Engine in given
    if builds and settings.precision != "fp32" and given.count(Network) < 2:
        raise TrtflowError(f"precision={settings.precision} needs the convert stage.")
    if cipher_for(settings.encryption) and settings.partition.dump_subgraphs:
        raise TrtflowError(
            "partition.dump_subgraphs would leave readable weights beside an encrypted engine."
        )
    for stage in stages:
        asked = stage.settings
        if Validation in stage.gives and "metric" in asked:
            bounded = asked.get("metric_min") is not None or asked.get("metric_max") is not None
            if bounded and not asked["metric"]:
                raise TrtflowError(f"a bound needs its metric:  {stage.name}.metric=top1")
            if asked["metric"] in BUILT_IN_METRICS and (asked.get("metric_min") or 0) > 1:
                raise TrtflowError(f"{asked['metric']} is 1 at most:  {stage.name}.metric_min=0.99")
            if (
                builds
                and settings.precision in QUANTIZED
                and not bounded
                and asked["tolerance"] is None
            ):
                raise TrtflowError(
                    f"{settings.precision} has no default budget. Give one:  {stage.name}.tolerance=0.05"
                )
    if re.search(r"@(latest|v\d+)$", settings.register or "", re.IGNORECASE):
        raise TrtflowError("register: MLflow reserves the aliases `latest` and v1, v2 and so on.")
    if settings.register and builds and not settings.model:
        raise TrtflowError("`register` needs a model; the built-in one is not registered.")
    if settings.register and Engine in given:
        if not settings.tracking.enabled or settings.tracking.log_engines == "none":
            raise TrtflowError("`register` needs the engine in MLflow, but tracking leaves it out.")
        if Validation not in given:
            raise TrtflowError("only a verified engine is registered, and no stage validates it.")
        if builds and settings.precision != "fp32" and not settings.data:
            raise TrtflowError(
                f"an {settings.precision} engine is registered only once verified on real samples."
                "\n  Give them:  data=samples.npz"
            )
