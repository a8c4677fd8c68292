from pathlib import Path
from typing import Annotated

from pydantic import Field

from trtflow.artifacts import Context, Description, Engine, Settings, Validation
from trtflow.records.encryption import refuse_other_key, unused_key
from trtflow.sources import lookup
from trtflow.system.errors import TrtflowError


def export(
    built: Engine | None,
    validation: Validation | None,
    settings: Settings,
    context: Context,
    *,
    dir: Annotated[Path | None, "The repository; by default triton/ in the run's folder."] = None,
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$"), "The model's name in Triton."] = "model",
) -> Description:
    """Add a verified engine to a Triton model repository, as the model's next version."""
    from trtflow.export import triton

    engine = (
        built.judged(validation)
        if built
        else lookup.find_engine(settings.engine, settings.store, context)
    )
    if obstacle := engine.manifest.obstacle_to_shipping():
        raise TrtflowError(f"the engine was not exported: {obstacle}")
    if engine.manifest.sealed:
        refuse_other_key(engine.path, settings.encryption)
    elif warning := unused_key(settings.encryption):
        context.warn(warning)
    repository = (dir or context.folder / "triton").absolute()
    return Description(triton.export(engine, repository, name, settings.tensorrt.plugins))
