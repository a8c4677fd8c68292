from trtflow.artifacts import Context, Engine, Manifest, Model, Network, Origin, Plan, Settings
from trtflow.flow import files
from trtflow.manifest import copy_engine


def serialize(
    plan: Plan, network: Network, model: Model, settings: Settings, context: Context
) -> Engine:
    """Write the plan and its manifest into the run's folder."""
    from trtflow.measure.data import data_of

    data = data_of(settings, context)
    manifest = Manifest(
        sha256=files.sha256(plan.path),
        bytes=plan.path.stat().st_size,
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
    )
    return copy_engine(Engine(plan.path, manifest), context.folder)
