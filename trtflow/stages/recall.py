from dataclasses import replace
from typing import Annotated

from trtflow import backends
from trtflow.artifacts import Context, Engine, Model, Settings
from trtflow.records.encryption import cipher_for
from trtflow.records.manifest import copy_engine
from trtflow.sources import lookup, provenance
from trtflow.sources.models import keep_derived
from trtflow.system import gpu
from trtflow.system.errors import TrtflowError


def recall(
    settings: Settings,
    context: Context,
    *,
    other_data: Annotated[bool, "Let `data` differ from the samples on record."] = False,
) -> tuple[Engine, Model, Settings]:
    """Copy `engine` into this run, and find the model and the samples that it was built from."""
    given = lookup.find_engine(settings.engine, settings.store, context)
    manifest = given.manifest
    record = lookup.find_result(str(settings.engine), settings.store, context)
    settings = provenance.as_recorded(settings, manifest.preprocessing)
    if not settings.seed and (manifest.check or record):
        seed = manifest.check.seed if manifest.check else record and record.config.get("seed")
        settings = replace(settings, seed=seed or 0)
    samples = manifest.check.data if manifest.check else manifest.data
    if samples and not (other_data and settings.data):
        data = provenance.recorded_data(samples, record, settings.data, settings.sourcing, context)
        settings = replace(settings, data=data)
    model = provenance.recorded_model(
        manifest.model, record, settings.model, settings.sourcing, context
    )
    # What this machine lacks is no fault of the engine's, so it must not leave a failed copy.
    if manifest.sealed and not cipher_for(settings.encryption):
        raise TrtflowError(f"{given.path} is encrypted. Give its key:  encryption.key_file=FILE")
    if backends.named(manifest.backend).uses_gpu:
        gpu.require(settings.device, f"verifying an engine of {manifest.library}")
    if not manifest.sealed:
        keep_derived(model, context)
    unverified = Engine(given.path, replace(manifest, status="unverified"))
    copy = copy_engine(unverified, context.folder / backends.file_name(manifest))
    return copy, model, settings
