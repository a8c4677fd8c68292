from trtflow.artifacts import Context, Description, Settings
from trtflow.records.encryption import unused_key
from trtflow.sources import lookup
from trtflow.sources.mlflow_store import store_uri
from trtflow.system.errors import TrtflowError
from trtflow.tracking import tracker


def publish(settings: Settings, context: Context) -> Description:
    """Register the engine of the run that `engine` names, under `register`."""
    if not settings.register or not settings.engine:
        raise TrtflowError(
            "say which engine, and under what name:  engine=runs:/ID register=NAME@ALIAS"
        )
    record = lookup.find_result(settings.engine, settings.store, context)
    if not (record and record.mlflow and record.mlflow.model_uri):
        raise TrtflowError(
            f"{settings.engine} has no engine in MLflow. Record it there:  pipeline=upload run=FOLDER"
        )
    if not record.encrypted and (warning := unused_key(settings.encryption)):
        context.warn(warning)
    store = store_uri(settings.store)
    try:
        uri = tracker.register(store, record.mlflow.run_id, settings.register, roll_back=True)
    except TrtflowError as error:
        if store == record.mlflow.tracking_uri or "not found" not in str(error):
            raise
        raise TrtflowError(
            f"that run is recorded in {record.mlflow.tracking_uri}, not in {store}.\n"
            f"  Name its store as `tracking.uri`, or verify it into this one:  pipeline=verify register={settings.register}"
        ) from None
    return Description({"registered": uri})
