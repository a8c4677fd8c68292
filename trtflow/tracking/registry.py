"""MLflow's model registry, for verified engines only. Runs in the tracking worker."""

import re
import tempfile
from pathlib import Path

from trtflow.artifacts import Manifest
from trtflow.records.manifest import from_json, read_record
from trtflow.sources import mlflow_store
from trtflow.system.errors import TrtflowError
from trtflow.tracking import store


def register(uri: str, run_id: str, name_and_alias: str, roll_back: bool) -> str:
    """An engine gets one version. Unless `roll_back`, an alias never moves to an older one."""
    from mlflow.exceptions import MlflowException

    client = store.client(uri)
    logged = store.artifacts(client, client.get_run(run_id)).list_artifacts("model")
    manifests = [each.path for each in logged if each.path.endswith(".json")]
    if not manifests:
        raise TrtflowError(f"run {run_id} holds no engine.")
    with tempfile.TemporaryDirectory() as folder:
        path = mlflow_store.fetch_mlflow(f"runs:/{run_id}/{manifests[0]}", Path(folder), uri)
        manifest = from_json(Manifest, read_record(path), path)
    if obstacle := manifest.obstacle_to_shipping():
        raise TrtflowError(f"the engine was not registered: {obstacle}")
    name, _, alias = name_and_alias.partition("@")
    run = client.get_run(run_id).info
    with store.lock(uri):
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        # Unity Catalog searches only by name, and leaves the tags out. A query can't hold any name.
        query = f"name = '{name}'" if re.fullmatch(r"[\w.-]+", name) else f"run_id = '{run.run_id}'"
        found = client.search_model_versions(query)
        numbers = [v.version for v in found if (v.name, v.run_id) == (name, run.run_id)]
        earlier = (client.get_model_version(name, number) for number in numbers)
        same = [v for v in earlier if v.tags.get("sha256") == manifest.sha256]
        tags = {
            "library": str(manifest.library),
            "precision": manifest.precision,
            "sha256": manifest.sha256,
        }
        made = same or [
            client.create_model_version(name, f"{run.artifact_uri}/model", run_id, tags=tags)
        ]
        version, aliases = int(made[0].version), client.get_registered_model(name).aliases
        if alias and (roll_back or version > int(aliases.get(alias, 0))):
            client.set_registered_model_alias(name, alias, str(version))
    return f"models:/{name}/{version}"
