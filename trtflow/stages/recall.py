from dataclasses import replace
from typing import Annotated

from trtflow import backends
from trtflow.artifacts import Context, Engine, Model, Settings
from trtflow.records.encryption import unused_key
from trtflow.records.manifest import copy_engine
from trtflow.sources import provenance
from trtflow.sources.models import keep_derived
from trtflow.system import gpu


def recall(
    settings: Settings,
    context: Context,
    *,
    other_data: Annotated[bool, "Let `data` differ from the samples on record."] = False,
) -> tuple[Engine, Model, Settings]:
    """Copy `engine` into this run, and find the model and the samples that it was built from."""
    given, model, settings = provenance.recalled(
        settings.engine, settings, context, other_data=other_data
    )
    manifest = given.manifest
    if not manifest.sealed and (warning := unused_key(settings.encryption)):
        context.warn(warning)
    # What this machine lacks is no fault of the engine's, so it must not leave a failed copy.
    if backends.named(manifest.backend).uses_gpu:
        gpu.require(settings.device, f"verifying an engine of {manifest.library}")
    if not manifest.sealed:
        keep_derived(model, context)
    unverified = Engine(given.path, replace(manifest, status="unverified"))
    copy = copy_engine(unverified, context.folder / backends.file_name(manifest))
    return copy, model, settings
