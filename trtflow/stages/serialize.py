from trtflow import backends
from trtflow.artifacts import (
    Batching,
    Context,
    Engine,
    Manifest,
    Model,
    Network,
    Origin,
    Plan,
    Sealed,
    Settings,
)
from trtflow.config.precisions import FP32
from trtflow.records.encryption import cipher_for
from trtflow.records.manifest import copy_engine
from trtflow.system import hashing
from trtflow.system.errors import TrtflowError


def serialize(
    plan: Plan,
    network: Network,
    model: Model,
    settings: Settings,
    context: Context,
    batching: Batching | None = None,
) -> Engine:
    """Write the plan and its manifest into the run's folder, encrypted if there is a key."""
    from trtflow.samples.data import data_of

    if settings.precision != FP32 and network.precision == FP32 and not network.conversion:
        context.warn(
            f"precision={settings.precision} was asked for, but the engine is fp32. A stage that"
            " converts says so:  dataclasses.replace(network, path=..., precision=...)"
        )
    path, sealed, data = plan.path, None, data_of(settings.sampling, model, context)
    if cipher := cipher_for(settings.encryption):
        if plan.weights:
            raise TrtflowError("an ONNX Runtime engine with external weights can't be encrypted.")
        path, sealed = (
            context.cache.new_folder() / "sealed",
            Sealed(cipher.method, hashing.sha256(plan.path)),
        )
        cipher.encrypt(plan.path.read_bytes(), path)
    if batching and plan.partition:
        batching = Batching(obstacle="the engine is partitioned")
    manifest = Manifest(
        sha256=hashing.sha256(path),
        bytes=path.stat().st_size,
        status="unverified",
        library=plan.library,
        target_gpus=plan.target_gpus,
        precision=network.precision,
        model=Origin(model.uri, model.sha256),
        inputs=network.inputs,
        outputs=network.outputs,
        profiles=plan.profiles.items,
        build=plan.settings,
        weights={name: hashing.sha256(plan.path.with_name(name)) for name in plan.weights},
        conversion=network.conversion,
        optimization=network.optimization,
        preprocessing=model.preprocessing,
        data=data.origin if data else None,
        partition=plan.partition,
        sealed=sealed,
        batching=batching and batching.within(plan.profiles),
    )
    return copy_engine(Engine(path, manifest), context.folder / backends.file_name(manifest))
