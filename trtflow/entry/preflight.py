"""Refusing, before any work, settings that are each valid but can't end well together."""

import re

from trtflow import backends
from trtflow.artifacts import Engine, Network, Validation
from trtflow.config.precisions import FP32
from trtflow.config.settings import Settings
from trtflow.flow.wiring import Pipeline
from trtflow.records.encryption import cipher_for
from trtflow.system.errors import TrtflowError, listed


def preflight(settings: Settings, stages: Pipeline) -> None:
    given = [kind for stage in stages for kind in stage.gives]
    builds = Network in given and Engine in given
    only_rewrite = sum("rewrites" in stage.settings for stage in stages)
    if builds and settings.precision != FP32 and given.count(Network) - only_rewrite < 2:
        raise TrtflowError(f"precision={settings.precision} needs the convert stage.")
    if settings.precision not in (precisions := backends.named(settings.backend).precisions):
        raise TrtflowError(f"backend={settings.backend} builds only {listed(precisions)}.")
    if cipher_for(settings.encryption) and settings.partition.dump_subgraphs:
        raise TrtflowError(
            "partition.dump_subgraphs would leave readable weights beside an encrypted engine."
        )
    if settings.register == "None":
        raise TrtflowError('register is the name "None". For no name, write:  register=null')
    if re.search(r"@(latest|v\d+)$", settings.register or "", re.IGNORECASE):
        raise TrtflowError("register: MLflow reserves the aliases `latest` and v1, v2 and so on.")
    if settings.register and builds and not settings.model:
        raise TrtflowError("`register` needs a model; the built-in one is not registered.")
    if settings.register and Engine in given:
        if not settings.tracking.enabled or settings.tracking.log_engines == "none":
            raise TrtflowError("`register` needs the engine in MLflow, but tracking leaves it out.")
        if Validation not in given:
            raise TrtflowError("only a verified engine is registered, and no stage validates it.")
        if builds and settings.precision != FP32 and not settings.data:
            raise TrtflowError(
                f"an {settings.precision} engine is registered only once verified on real samples."
                "\n  Give them:  data=samples.npz"
            )
