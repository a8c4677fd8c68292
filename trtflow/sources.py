"""Fetching from the Hugging Face Hub and from MLflow. Their libraries load on first use."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from trtflow.flow import secrets
from trtflow.flow.errors import TrtflowError, describe

STORE_FILE = "mlflow.db"
_HUB = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/(.+)")


def is_mlflow(uri: str) -> bool:
    return uri.startswith(("runs:/", "models:/", "mlflow-artifacts:/"))


def store_uri(asked: str | None, output_dir: Path = Path("outputs")) -> str:
    """The tracking URI in force, with its password hidden."""
    uri = asked or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri and "mlflow" in sys.modules and sys.modules["mlflow"].is_tracking_uri_set():
        uri = sys.modules["mlflow"].get_tracking_uri()
    uri = uri or f"sqlite:///{output_dir / STORE_FILE}"
    if uri.startswith("sqlite:///"):
        return (
            f"sqlite:///{Path(uri.removeprefix('sqlite:///')).expanduser().absolute().as_posix()}"
        )
    return str(secrets.hide(uri))


def client(store: str) -> Any:
    from mlflow import MlflowClient

    return MlflowClient(secrets.reveal(store), secrets.reveal(store))


def fetch_hub(uri: str, sibling: str | None = None) -> tuple[Path, str]:
    """A file of the hub, or the one of that name beside it, and its URI at the exact commit."""
    from huggingface_hub import hf_hub_download

    match = _HUB.fullmatch(uri)
    if not match:
        raise TrtflowError(f'cannot read "{uri}". Write it as hf://OWNER/REPO[@REVISION]/FILE')
    repo, revision, name = match.groups()
    name = (Path(name).parent / sibling).as_posix() if sibling else name
    try:
        path = Path(hf_hub_download(repo, name, revision=revision))
    except Exception as error:
        reason = " ".join(describe(error).split())[:300]
        raise TrtflowError(f'cannot fetch "{name}" of {repo} from the hub: {reason}') from None
    commit = path.parents[len(Path(name).parts) - 1].name
    return path, f"hf://{repo}@{commit}/{name}"


def fetch_mlflow(uri: str, folder: Path, store: str) -> Path:
    if store.startswith("sqlite:///") and not Path(store.removeprefix("sqlite:///")).exists():
        raise TrtflowError(
            f"cannot fetch {uri}: there is no MLflow store at {store}\n"
            "  Say where it is:  tracking.uri=URI, or MLFLOW_TRACKING_URI"
        )
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    from mlflow.artifacts import download_artifacts

    real = secrets.reveal(store)
    try:
        return Path(
            download_artifacts(uri, dst_path=str(folder), tracking_uri=real, registry_uri=real)
        )
    except Exception as error:
        reason = secrets.scrub(" ".join(describe(error).split()))[:400]
        raise TrtflowError(f"cannot fetch {uri} from {store}: {reason}") from None


def fetch_engine(uri: str, folder: Path, store: str) -> Path:
    """The folder with an engine and its manifest, for a run, a model or the engine's own URI."""
    uri = re.sub(r"/model\.(engine|onnx)[\w.]*$", "", uri.rstrip("/"))
    whole_run = re.fullmatch(r"runs:/[^/]+", uri)
    return fetch_mlflow(f"{uri}/model" if whole_run else uri, folder, store)


def run_id_of(uri: str, store: str) -> str | None:
    """The run that an MLflow URI comes from."""
    if match := re.match(r"runs:/([^/]+)", uri):
        return match[1]
    if match := re.fullmatch(r"models:/([^/@]+)@([^/]+)/?", uri):
        return str(client(store).get_model_version_by_alias(*match.groups()).run_id)
    if match := re.fullmatch(r"models:/([^/@]+)/(\d+)/?", uri):
        return str(client(store).get_model_version(*match.groups()).run_id)
    return None
