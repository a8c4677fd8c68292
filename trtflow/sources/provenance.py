"""Finding again the model and the samples that a record names, and proving them the same.

`given` is where the user says that it is.
"""

from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from trtflow.artifacts import Context, Model, Origin
from trtflow.config.settings import Store
from trtflow.records.result import Result
from trtflow.sources import lookup, mlflow_store
from trtflow.sources.models import find_model
from trtflow.system.errors import TrtflowError

T = TypeVar("T")


def recorded_model(
    origin: Origin, record: Result | None, given: str | None, store: Store, context: Context
) -> Model:
    def fetch(uri: str) -> tuple[Model, str]:
        model = find_model(uri, store, context)
        return model, model.sha256

    stored = record.mlflow.source_uri if record and record.mlflow else None
    places = [given] if given else [origin.uri, _beside(origin, record), stored]
    return _first_match("model", origin, places, fetch)


def recorded_data(
    origin: Origin, record: Result | None, given: str | None, store: Store, context: Context
) -> str:
    from trtflow.samples.data import data_of

    def fetch(uri: str) -> tuple[str, str]:
        if mlflow_store.is_mlflow(uri):
            uri = str(lookup.fetch(uri, store, context))
        elif not given and not Path(uri).exists():
            # It may be a function's name, and only the user can ask for code to be run.
            raise TrtflowError("it is not a file or folder here")
        data = data_of(uri, context)
        assert data is not None
        return uri, data.sha256

    stored = record.mlflow.data_uri if record and record.mlflow else None
    places = [given] if given else [origin.uri, _beside(origin, record), stored]
    return _first_match("data", origin, places, fetch)


def _beside(origin: Origin, record: Result | None) -> str | None:
    """A file that was copied along with the run's folder."""
    path = record.folder / PurePath(origin.uri).name if record else None
    return str(path) if path and path.exists() else None


def _first_match(
    key: str, origin: Origin, places: Iterable[str | None], fetch: Callable[[str], tuple[T, str]]
) -> T:
    tried = []
    for place in dict.fromkeys(filter(None, places)):
        try:
            found, sha256 = fetch(place)
        except TrtflowError as error:
            tried.append(f"{place}: {str(error).splitlines()[0]}")
            continue
        if sha256 == origin.sha256:
            return found
        tried.append(f"{place}: its hash is {sha256[:12]}, so it is another one")
    raise TrtflowError(
        f"the {key} on record, with the hash {origin.sha256[:12]}, was not found.\n  "
        + "\n  ".join(
            [*tried, f"Say where it is:  {key}=PATH,  or to use the record's place:  {key}=null"]
        )
    )
