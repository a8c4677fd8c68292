"""Finding again the model and the samples that a record names, and proving them the same.

`given` is where the user says that it is.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path, PurePath
from typing import TypeVar

from trtflow.artifacts import Context, Engine, Model, Origin, Preprocessing
from trtflow.config.settings import Preprocess, Settings, Sourcing
from trtflow.records.encryption import cipher_for, refuse_other_key
from trtflow.records.result import DERIVED, Result
from trtflow.sources import lookup, mlflow_store
from trtflow.sources.models import find_model
from trtflow.sources.pytorch.source import kind_of
from trtflow.system.errors import TrtflowError

T = TypeVar("T")
_WHERE_IS_THE_PROCESSOR = "Say where the one on record is:  preprocess.from=PATH"


def recalled(
    reference: str | None, settings: Settings, context: Context, *, other_data: bool
) -> tuple[Engine, Model, Settings]:
    """An engine, its model, and the settings with its samples. With `other_data`, `data` may differ."""
    engine = lookup.find_engine(reference, settings.store, context)
    manifest, record = engine.manifest, lookup.find_result(str(reference), settings.store, context)
    # First, since a run without the key would leave the model and the samples readable in the cache.
    if manifest.sealed and not cipher_for(settings.encryption):
        raise TrtflowError(f"{engine.path} is encrypted. Give its key:  encryption.key_file=FILE")
    if manifest.sealed:
        refuse_other_key(engine.path, settings.encryption)
    settings = as_recorded(settings, manifest.preprocessing)
    if not settings.seed and manifest.check:
        settings = replace(settings, seed=manifest.check.seed)
    elif not settings.seed and record:
        settings = replace(settings, seed=record.config.get("seed", 0))
    samples = manifest.check.data if manifest.check else manifest.data
    if samples and not (other_data and settings.data):
        try:
            data = recorded_data(samples, record, settings.data, settings.sourcing, context)
        except TrtflowError as error:
            raise TrtflowError(
                f"{error}\n  A changed file, seed or preprocess.max_samples gives other samples."
                " To verify on those:  data=PATH recall.other_data=true"
            ) from None
        settings = replace(settings, data=data)
    model = recorded_model(manifest.model, record, settings.model, settings.sourcing, context)
    require_same_numbers(model, manifest.preprocessing)
    return engine, model, settings


def require_same_numbers(model: Model, recorded: Preprocessing | None) -> None:
    """A processor's folder may have been written again, by a later training."""
    now = model.preprocessing
    if now and recorded and (change := now.renumbered(replace(recorded, classes=now.classes))):
        raise TrtflowError(f"{now.processor} now has {change}.\n  {_WHERE_IS_THE_PROCESSOR}")


def as_recorded(settings: Settings, how: Preprocessing | None) -> Settings:
    """With the preprocessing on record. The user may say where its processor is now."""
    if how is None:
        return settings
    asked = replace(how.settings, from_=settings.preprocess.from_ or how.processor)
    if settings.preprocess.max_samples != Preprocess.max_samples:
        asked = replace(asked, max_samples=settings.preprocess.max_samples)
    columns = settings.preprocess.columns or asked.columns
    classes = settings.preprocess.classes or asked.classes
    return replace(settings, preprocess=replace(asked, columns=columns, classes=classes))


def recorded_model(
    origin: Origin, record: Result | None, given: str | None, sourcing: Sourcing, context: Context
) -> Model:
    from trtflow.samples.data import medium_of

    if not medium_of(sourcing.sampling, context):  # then the processor need not be at hand
        asked = replace(sourcing.sampling.preprocess, from_=None)
        sourcing = replace(sourcing, sampling=replace(sourcing.sampling, preprocess=asked))
    elif (
        place := Path(sourcing.sampling.preprocess.from_ or "")
    ).is_absolute() and not place.exists():
        raise TrtflowError(f"there is no processor at {place}.\n  {_WHERE_IS_THE_PROCESSOR}")
    is_derived = bool(record and record.model and record.model.is_derived)

    def fetch(uri: str) -> tuple[Model, str]:
        if not given and kind_of(uri) in ("saved", "function"):
            raise TrtflowError(f"it is code, which runs only if you name it:  model={uri}")
        model = find_model(uri, sourcing, context)
        return replace(
            model, uri=origin.uri, is_derived=True
        ) if is_derived else model, model.sha256

    stored = record.mlflow.source_uri if record and record.mlflow else None
    places = [origin.uri, _beside(origin, record), stored]
    if record and is_derived:  # another version of PyTorch would export another graph
        kept = record.folder / DERIVED
        places = [str(kept) if kept.exists() else None, stored, origin.uri]
    return _first_match("model", origin, [given] if given else places, fetch)


def recorded_data(
    origin: Origin, record: Result | None, given: str | None, sourcing: Sourcing, context: Context
) -> str:
    from trtflow.samples.data import data_of

    def fetch(uri: str) -> tuple[str, str]:
        if uri == stored:  # with the files that a table names
            folder, name = uri.rsplit("/", 1)
            uri = str(lookup.fetch(folder, sourcing.store, context) / name)
        elif mlflow_store.is_mlflow(uri):
            uri = str(lookup.fetch(uri, sourcing.store, context))
        elif not given and not Path(uri).exists():
            # It may be a function's name, and only the user can ask for code to be run.
            raise TrtflowError("it is not a file or folder here")
        data = data_of(replace(sourcing.sampling, data=uri), None, context)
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
            tried.append(f"{place}: {error}")
            continue
        if sha256 == origin.sha256:
            return found
        tried.append(f"{place}: its hash is {sha256[:12]}, so it is another one")
    raise TrtflowError(
        f"the {key} on record, with the hash {origin.sha256[:12]}, was not found.\n  "
        + "\n  ".join(
            [
                *tried,
                f"Say where it is, or give null to try the places on record:  {key}=PATH",
            ]
        )
    )
