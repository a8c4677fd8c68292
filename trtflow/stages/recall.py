from dataclasses import replace
from typing import Annotated

from trtflow import lookup, provenance
from trtflow.artifacts import Context, Engine, Model, Settings
from trtflow.backends import gpu
from trtflow.encryption import cipher_for
from trtflow.flow.errors import TrtflowError
from trtflow.manifest import copy_engine


def recall(
    settings: Settings,
    context: Context,
    *,
    other_data: Annotated[bool, "Let `data` differ from the samples on record."] = False,
) -> tuple[Engine, Model, Settings]:
    """Copy `engine` into this run, and find the model and the samples that it was built from."""
    given = lookup.find_engine(settings, context)
    manifest = given.manifest
    record = lookup.find_result(str(settings.engine), settings, context)
    model = provenance.recorded_model(manifest.model, record, settings, context)
    samples = manifest.check.data if manifest.check else manifest.data
    if samples and not (other_data and settings.data):
        settings = replace(
            settings, data=provenance.recorded_data(samples, record, settings, context)
        )
    if manifest.check and not settings.seed:
        settings = replace(settings, seed=manifest.check.seed)
    # What this machine lacks is no fault of the engine's, so it must not leave a failed copy.
    if manifest.sealed and not cipher_for(settings.encryption):
        raise TrtflowError(f"{given.path} is encrypted. Give its key:  encryption.key_file=FILE")
    if manifest.backend == "tensorrt":
        gpu.require(settings.device, "verifying a TensorRT engine")
    copy = copy_engine(Engine(given.path, replace(manifest, status="unverified")), context.folder)
    return copy, model, settings
