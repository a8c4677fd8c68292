from typing import Annotated

from trtflow.artifacts import Context, Description, Settings
from trtflow.sources import lookup
from trtflow.system.errors import TrtflowError, listed


def report(
    settings: Settings,
    context: Context,
    *,
    latest: Annotated[int, "Without `run`: how many of the experiment's latest runs."] = 100,
) -> Description:
    """Compare the runs and sweeps that `run` lists, by folder or MLflow id, joined by commas."""
    from trtflow.report import files
    from trtflow.report.ranking import rank

    results = lookup.find_results(settings.run, settings.store, context, latest)
    if not results:
        raise TrtflowError("there are no runs to report. Name some:  run=FOLDER,RUN_ID")
    rows = rank(results, settings.objective)
    files.write(context.folder, rows, f"{len(rows)} run{'s' * (len(rows) != 1)}")
    facts = {"runs": str(len(rows)), "best": listed(row.name for row in rows if row.best)}
    return Description(
        facts
        | {"report": str(context.folder / files.REPORT), "table": str(context.folder / files.TABLE)}
    )
