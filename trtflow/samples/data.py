"""Reading the user's samples: files of arrays, images, sounds or texts, or a function."""

import difflib
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from trtflow.artifacts import Context, Medium, Model, Origin, Profiles, Tensor
from trtflow.config.settings import Sampling
from trtflow.flow.digest import digest
from trtflow.flow.typed import FUNCTION, locate
from trtflow.samples.files import tables
from trtflow.samples.files.choosing import ENDINGS, Chosen, choose_files
from trtflow.samples.files.listing import ARRAYS, list_samples, natural
from trtflow.samples.files.reading import Reader
from trtflow.samples.files.rows import choose_rows
from trtflow.samples.records import LABELS, Arrays, Record, is_label, save_arrays
from trtflow.system import hashing
from trtflow.system.errors import TrtflowError, describe, listed


@dataclass(frozen=True)
class Data:
    uri: str = field(compare=False)
    sha256: str
    sources: tuple[Path, ...] = field(default=(), compare=False)
    """Files of arrays."""
    chosen: Chosen | None = field(default=None, compare=False)
    """Or images, sounds or texts, which `reader` turns into arrays in the way that `reading` names."""
    reader: Reader | None = field(default=None, compare=False)
    reading: object = None

    @property
    def origin(self) -> Origin:
        return Origin(self.uri, self.sha256)

    def unused(self, model: Model) -> list[str]:
        """The names of the arrays that are neither inputs nor outputs, in the first file."""
        if not self.sources or self.sources[0].suffix.lower() != ".npz":
            return []
        with zipfile.ZipFile(self.sources[0]) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
        return _unused(names, model) if len(names) > 1 else []

    def records(self, model: Model, profiles: Profiles, *, columns: bool) -> Iterator[Record]:
        """With `columns`, a file's other arrays are read too."""
        if self.reader:
            yield from self.reader.records(profiles)
        for source in self.sources:
            is_inside = source.parent.is_relative_to(self.uri)
            label = source.relative_to(self.uri).as_posix() if is_inside else source.name
            try:
                arrays = _read(source, model, label, columns)
            except (ValueError, EOFError, OSError, zipfile.BadZipFile) as error:
                pickled = "pickle" in str(error).lower() or "objects" in str(error)
                cause = (
                    "it holds pickled objects, or is no NumPy file" if pickled else describe(error)
                )
                raise TrtflowError(
                    f"cannot read {source}: {cause}. Save arrays of numbers."
                ) from None
            yield _named(label, arrays, model)


def data_of(sampling: Sampling, model: Model | None, context: Context) -> Data | None:
    """The run's samples. A function is called once, so that every stage sees the same ones.

    Without a model, there is only their hash.
    """
    if not sampling.data:
        return None
    asked = sampling.preprocess
    key = ("data", sampling.data, sampling.seed, asked.max_samples, asked.columns)
    data = context.once(key, lambda: _open(str(sampling.data), sampling, context))
    if not (model and data.chosen):
        return data
    reader = Reader(data.chosen, data.sha256, model, context)
    return replace(data, reader=reader, reading=reader.key)


def medium_of(sampling: Sampling, context: Context) -> Medium | None:
    """None for arrays, and for what is no file or folder."""
    if not (sampling.data and Path(sampling.data).expanduser().exists()):
        return None
    data = data_of(sampling, None, context)
    return data.chosen.medium if data and data.chosen else None


def _open(uri: str, sampling: Sampling, context: Context) -> Data:
    path = Path(uri).expanduser().absolute()
    ending = path.suffix.lower()
    if not path.exists():
        if not FUNCTION.fullmatch(uri) or ending in (*ARRAYS, *tables.ENDINGS):
            raise TrtflowError(f"data: there is no file or folder at {path}")
        return _spool(uri, context.cache.new_folder())
    if path.is_file() and ending in tables.ENDINGS:
        return _of_table(path, sampling, context)
    if path.is_file() and ending in ARRAYS:
        context.watch([path])
        return Data(str(path), hashing.sha256(path), (path,))
    found = list_samples(path)

    def note_unread(unread: list[Path], reason: str) -> None:
        if names := [each.relative_to(path) for each in unread]:
            context.note(f"data: not read, as {reason}: {listed(names, 3)}.")

    if arrays := found.arrays:
        note_unread(found.media, f"the folder has arrays, such as {arrays[0].name}")
        context.watch(found.sample_files)
        return Data(str(path), digest(arrays), tuple(arrays))
    # As the hub's sets have it. Where there are subfolders, those give the labels.
    is_flat = len({each.parent for each in found.media}) == 1
    for table in (path / "metadata.csv", path / "metadata.jsonl") if is_flat else ():
        if table.exists() and "file_name" in next(tables.Table(table).rows(), (0, {}))[1]:
            context.note(f"data: the samples are those that {table.name} names.")
            return _of_table(table, sampling, context)
    if not found.media:
        what = (
            "holds no .npz, .npy or test_data_set_* folder, and no images or sounds"
            if path.is_dir()
            else "is no .npz or .npy, and no image or sound of a known kind"
        )
        raise TrtflowError(
            f"data: {path} {what}.\n  Texts come in one file that ends in {listed(tables.ENDINGS)}."
        )
    note_unread(
        found.others, f"they are no {ENDINGS[found.media[0].suffix.lower()]}s of a known kind"
    )
    root = path if path.is_dir() else path.parent
    chosen = choose_files(root, found.media, sampling.preprocess.max_samples, sampling.seed)
    return _of_chosen(path, chosen, context)


def _of_table(path: Path, sampling: Sampling, context: Context) -> Data:
    chosen = choose_rows(path, sampling.preprocess, sampling.seed)
    first, columns = chosen.items[0], " and ".join(chosen.read_from)
    if isinstance(first.content, tuple) and len(first.content) > len(chosen.read_from):
        context.note("data: each line has a tab, so the lines are read as pairs of texts.")
    if not sampling.preprocess.columns and first.columns.keys() - {LABELS}:
        context.note(f"data: the {chosen.medium}s are those of {columns}.")
    if chosen.skipped:
        context.note(f"data: {chosen.skipped:,} rows have nothing in {columns}, and are skipped.")
    return _of_chosen(path, chosen, context)


def _of_chosen(path: Path, chosen: Chosen, context: Context) -> Data:
    context.watch(chosen.files)
    if chosen.total > len(chosen.items):
        context.note(
            f"data: {len(chosen.items):,} of the {chosen.total:,} {chosen.medium}s are used, spread"
            f" evenly. For all:  preprocess.max_samples={chosen.total}"
        )
    samples = [(item.content, item.columns) for item in chosen.items]
    return Data(str(path), digest((samples, chosen.labels)), chosen=chosen)


def _spool(target: str, folder: Path) -> Data:
    given = locate(target)()
    batches = [given] if isinstance(given, Mapping | np.ndarray) else given
    if not isinstance(batches, Iterable):
        raise TrtflowError(f"data: {target} must return or yield dicts of arrays.")
    sources, hashes = [], []
    for number, batch in enumerate(batches):
        named = batch if isinstance(batch, Mapping) else {"arr_0": batch}
        arrays = {str(name): np.asarray(array) for name, array in named.items()}
        sources.append(folder / f"sample {number}.npz")
        save_arrays(sources[-1], arrays)
        hashes.append(digest(arrays))
    if not sources:
        raise TrtflowError(f"data: {target} gave no samples.")
    return Data(target, digest(hashes), tuple(sources))


def _read(source: Path, model: Model, label: str, columns: bool) -> Arrays:
    if source.is_dir():
        return _test_set(source, "input", model.inputs) | _test_set(source, "output", model.outputs)
    if source.suffix.lower() == ".npy":
        return {"arr_0": np.load(source, mmap_mode="r")}
    with zipfile.ZipFile(source) as archive:
        members = {
            each.filename[:-4]: each
            for each in archive.infolist()
            if each.filename.endswith(".npy")
        }
        wanted = {tensor.name for tensor in (*model.inputs, *model.outputs)}
        if columns or not all(tensor.name in members for tensor in model.inputs):
            wanted = set(members)  # also the one unnamed array, or those to list in the error
        _refuse_misspelled(members, model, label)
        return {n: _member(source, archive, each) for n, each in members.items() if n in wanted}


def _unused(names: Iterable[str], model: Model) -> list[str]:
    known = {tensor.name for tensor in (*model.inputs, *model.outputs)}
    return [name for name in names if name not in known and not is_label(name)]


def _refuse_misspelled(names: Collection[str], model: Model, label: str) -> None:
    """An array that is all but named like an output is meant as its expected values."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name.casefold())

    absent = {plain(t.name): t.name for t in model.outputs if t.name not in names}
    for name in _unused(names, model):
        for close in difflib.get_close_matches(plain(name), absent, 1, 0.8):
            raise TrtflowError(
                f'data: {label} has an array "{name}", and the model an output "{absent[close]}".\n'
                f'  If it holds that output\'s expected values, name it "{absent[close]}";'
                " if not, give it a name that is less alike."
            )


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """NumPy can't map an array inside a .npz, though an uncompressed one lies there as it is."""
    with archive.open(member) as file:
        if member.compress_type != zipfile.ZIP_STORED or member.file_size < 2**24:
            return np.lib.format.read_array(file)
        version = np.lib.format.read_magic(file)
        formats = np.lib.format
        read = formats.read_array_header_1_0 if version == (1, 0) else formats.read_array_header_2_0
        shape, fortran, dtype = read(file)
        header = file.tell()
    if dtype.hasobject:
        raise ValueError("pickle")
    name_and_extra = np.fromfile(path, "<u2", 2, offset=member.header_offset + 26)
    start = member.header_offset + 30 + int(name_and_extra.sum()) + header
    return np.memmap(path, dtype, "r", start, shape, "F" if fortran else "C")


def _test_set(folder: Path, kind: str, tensors: Sequence[Tensor]) -> Arrays:
    """ONNX's test data: by name where the files have the model's names, else by position."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        protos = [
            onnx.load_tensor(file) for file in sorted(folder.glob(f"{kind}_*.pb"), key=natural)
        ]
    except DecodeError as error:
        raise ValueError(error) from None
    names = [tensor.name for tensor in tensors]
    if all(proto.name in names for proto in protos):
        names = [proto.name for proto in protos]
    return {name: onnx.numpy_helper.to_array(p) for name, p in zip(names, protos, strict=False)}


def _named(label: str, arrays: Arrays, model: Model) -> Record:
    if list(arrays) == ["arr_0"] and len(model.inputs) == 1:
        arrays = {model.inputs[0].name: arrays["arr_0"]}
    if missing := [tensor.name for tensor in model.inputs if tensor.name not in arrays]:
        held = listed(f"{name} {list(array.shape)}" for name, array in arrays.items())
        raise TrtflowError(
            f"data: {label} has no array for {listed(missing)}.\n"
            f"  Its arrays:         {held}\n"
            f"  The model's inputs: {listed(f'{t.name} {t.spelled}' for t in model.inputs)}\n"
            "  Save them by name:  np.savez(FILE, **{NAME: array})"
        )
    inputs = {tensor.name: arrays[tensor.name] for tensor in model.inputs}
    expected = {
        tensor.name: arrays[tensor.name] for tensor in model.outputs if tensor.name in arrays
    }
    others = {name: array for name, array in arrays.items() if name not in inputs | expected}
    if name := LABELS if LABELS in others else next(filter(is_label, others), None):
        others[LABELS] = others[name]
    return Record(label, inputs, expected, columns=others)


def as_input(tensor: Tensor, array: np.ndarray, label: str) -> np.ndarray:
    """In the input's type. Floats may round, but no value may become another."""
    wanted = np.dtype(tensor.dtype)
    if array.dtype.kind in "USOc":
        raise TrtflowError(f'data: "{tensor.name}" in {label} holds {array.dtype}, not numbers.')
    with np.errstate(all="ignore"):
        cast = np.asarray(array, wanted, order="C")
    if array.dtype != wanted:
        whole = wanted.kind in "iub"
        if not np.array_equal(*((cast, array) if whole else (np.isinf(cast), np.isinf(array)))):
            raise TrtflowError(
                f'data: "{tensor.name}" in {label} has values that {wanted} can\'t hold.'
            )
    return cast
