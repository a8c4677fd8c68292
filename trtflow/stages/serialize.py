from trtflow.artifacts import (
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
from trtflow.encryption import cipher_for
from trtflow.flow import files
from trtflow.flow.errors import TrtflowError
from trtflow.manifest import copy_engine


def serialize(
    plan: Plan, network: Network, model: Model, settings: Settings, context: Context
) -> Engine:
    """Write the plan and its manifest into the run's folder, encrypted if there is a key."""
    from trtflow.measure.data import data_of

    path, sealed, data = plan.path, None, data_of(settings, context)
    if cipher := cipher_for(settings.encryption):
        if plan.weights:
            raise TrtflowError("an ONNX Runtime engine with external weights can't be encrypted.")
        path, sealed = (
            context.cache.new_folder() / "sealed",
            Sealed(cipher.method, files.sha256(plan.path)),
        )
        cipher.encrypt(plan.path.read_bytes(), path)
    manifest = Manifest(
        sha256=files.sha256(path),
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
        weights={name: files.sha256(plan.path.with_name(name)) for name in plan.weights},
        conversion=network.conversion,
        data=data.origin if data else None,
        partition=plan.partition,
        sealed=sealed,
    )
    return copy_engine(Engine(path, manifest), context.folder)
