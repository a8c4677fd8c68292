from dataclasses import replace
from pathlib import Path

from trtflow import backends
from trtflow.artifacts import Context, Description, Profile, Settings
from trtflow.backends.options import CannotBuild
from trtflow.graph.cached import facts_of
from trtflow.records.manifest import find_engine, open_engine, read_manifest
from trtflow.sources import lookup
from trtflow.sources.models import find_model
from trtflow.stages.parse import parse
from trtflow.system.errors import Rejected, listed


def inspect(settings: Settings, context: Context) -> Description:
    """Describe `model`, or `engine`: from its manifest, or by loading it if it has none."""
    if not settings.engine:
        return _model(settings, context)
    path = find_engine(lookup.engine_place(settings.engine, settings.store, context))
    if read_manifest(path) is None:
        return _plan(path, settings)
    manifest = open_engine(path).manifest
    facts = {
        "status": manifest.status,
        "library": str(manifest.library),
        "precision": manifest.precision,
        "target GPUs": ", ".join(manifest.target_gpus) or "none",
        "size": f"{manifest.bytes:,} bytes",
        "sha256": manifest.sha256,
        "model": manifest.model.uri,
        "model sha256": manifest.model.sha256,
    }
    for number, part in enumerate(manifest.partition):
        facts[f"part {number}"] = f"on {part.backend}: {listed(part.nodes, 6)}"
    if manifest.optimization:
        facts["rewrites"] = ", ".join(manifest.optimization.rewrites)
    if manifest.sealed:
        facts["encrypted"] = manifest.sealed.method
    if check := manifest.check:
        samples = "real" if check.data else "random"
        where = check.gpu or "the CPU"
        facts["checked"] = (
            f"error {check.error:.2g} of {check.tolerance:g}, {samples} samples, on {where}"
        )
    return Description(facts | _profiles(manifest.profiles), manifest.inputs, manifest.outputs)


def _model(settings: Settings, context: Context) -> Description:
    # TensorRT loads in its worker while this process reads the graph.
    context.on_first_miss = backends.create(settings.backend, settings.machine).start
    model = find_model(settings.model, settings.sourcing, context)
    found = facts_of(model.path, context)
    facts = {
        "model": model.uri,
        "sha256": model.sha256,
        "precision": found.precision,
        "operators": ", ".join(f"{name} {count}" for name, count in found.operators.items()),
    }
    if found.expansions:
        facts["built in standard form"] = ", ".join(found.expansions)
    described = Description(facts, model.inputs, model.outputs)
    try:
        _, network = parse(settings, context)
    except CannotBuild as error:
        raise Rejected(str(error), described) from None
    return replace(described, inputs=network.inputs, outputs=network.outputs)


def _plan(path: Path, settings: Settings) -> Description:
    from trtflow.runtime.loading import load

    with load(path, device=settings.device, kernel_cache=False, prepare=False) as engine:
        facts = {"name": engine.name, "library": str(engine.library)} | _profiles(engine.profiles)
        return Description(facts, engine.inputs, engine.outputs)


def _profiles(profiles: tuple[Profile, ...]) -> dict[str, str]:
    return {f"profile {index}": str(profile) for index, profile in enumerate(profiles)}
