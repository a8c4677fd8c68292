from pathlib import Path

from trtflow.artifacts import Description, Settings
from trtflow.flow.errors import TrtflowError
from trtflow.result import FILE
from trtflow.tracking.tracker import Destination, Tracker


def upload(settings: Settings) -> Description:
    """Record the folder that `run` names in MLflow."""
    folder = Path(settings.run or "").expanduser().absolute()
    if not settings.run or not (folder / FILE).exists():
        raise TrtflowError("say which folder, one with a result.json:  run=FOLDER")
    tracked = Tracker().record(Destination.of(settings), folder)
    return Description({"MLflow run": tracked.run_id, "store": tracked.tracking_uri})
