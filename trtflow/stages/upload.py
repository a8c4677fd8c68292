from dataclasses import replace
from pathlib import Path

from trtflow.artifacts import Context, Description, Settings
from trtflow.records.result import FILE, SWEEP_FILE, Result
from trtflow.report.ranking import rank
from trtflow.sources import lookup
from trtflow.system.errors import TrtflowError
from trtflow.tracking import tracker
from trtflow.tracking.destination import Destination, not_uploaded


def upload(settings: Settings, context: Context) -> Description:
    """Record the folder that `run` names, a run's or a sweep's, in MLflow."""
    folder, to = Path(settings.run or "").expanduser().absolute(), Destination.of(settings)
    if settings.run and (folder / FILE).exists():
        tracked = tracker.record(to, folder)
        for why in not_uploaded(to, Result.read(folder)):
            context.warn(why)
        if (folder / SWEEP_FILE).exists():  # a tuning run's trials
            tracker.settle(replace(to, log_engines="none"), folder)
    elif settings.run and (folder / SWEEP_FILE).exists():
        rows = rank(lookup.results_in(folder), settings.objective)
        best = [row.result.folder for row in rows if row.best]
        status = tracker.status_of(row.result for row in rows)
        tracked = tracker.close_parent(to, folder, best, status, "")
    else:
        raise TrtflowError("say which folder, one with a result.json or a sweep.json:  run=FOLDER")
    return Description({"MLflow run": tracked.run_id, "store": tracked.tracking_uri})
