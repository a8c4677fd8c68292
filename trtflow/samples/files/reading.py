"""The chosen images, sounds or texts, as batches of a model's inputs."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trtflow.artifacts import Context, Model, Profiles
from trtflow.graph.cached import versions
from trtflow.samples.files.choosing import Chosen, Item
from trtflow.samples.files.columns import columns_override
from trtflow.samples.files.decoding import Decoded
from trtflow.samples.files.sounds import lengths_for
from trtflow.samples.files.tokens import Tokens
from trtflow.samples.files.values import column_of
from trtflow.samples.records import LABELS, Arrays, Record
from trtflow.system import extras
from trtflow.system.errors import TrtflowError, listed

_SPLITS = ("train", "val", "valid", "validation", "dev", "test")


class Reader:
    def __init__(self, chosen: Chosen, sha256: str, model: Model, context: Context) -> None:
        if model.preprocessing is None:
            raise TrtflowError(
                f"data holds {chosen.medium}s, but the stage that gave the model has no preprocessing"
                " for them. Give arrays:  data=samples.npz"
            )
        _refuse_pairs_for_an_embedder(chosen, model)
        self._chosen, self._sha256, self._model, self._context = chosen, sha256, model, context
        self.key = (model.preprocessing, model.processor, model.inputs, versions(extras.LIBRARIES))
        self._columns = _columns(chosen, _class_numbers(chosen, model, context))
        self._rows = {item.name: row for row, item in enumerate(chosen.items)}

    def records(self, profiles: Profiles) -> Iterator[Record]:
        for items, inputs in self._batches(profiles):
            names = tuple(item.name for item in items)
            rows = [self._rows[name] for name in names]
            columns = {name: values[rows] for name, values in self._columns.items()}
            yield Record(names[0], inputs, {}, names, columns)

    def _batches(self, profiles: Profiles) -> Iterator[tuple[list[Item], Arrays]]:
        items = self._chosen.items
        if self._chosen.medium == "text":
            # Samples take their roles in turn, so labels that alternate would each get one role.
            items = tuple(sorted(items, key=lambda item: str(item.columns.get(LABELS))))
            yield from self._tokens(profiles).batches(items)
            return
        for file, numbers in self._decoded(profiles).batches.items():
            with np.load(file) as arrays:
                inputs = {t.name: arrays[f"arr_{at}"] for at, t in enumerate(self._model.inputs)}
            yield [items[number] for number in numbers], inputs

    def _tokens(self, profiles: Profiles) -> Tokens:
        key = ("tokens", self._model.sha256, profiles)
        return self._context.once(key, lambda: Tokens(self._model, profiles))

    def _lengths(self, profiles: Profiles) -> tuple[int, int | None]:
        is_sound = self._chosen.medium == "sound"
        return lengths_for(self._model, profiles) if is_sound else (0, None)

    def _decoded(self, profiles: Profiles) -> Decoded:
        """What was decoded to choose a range serves again, if that range cuts and pads no more."""
        usual, asked = self._lengths(Profiles(())), self._lengths(profiles)
        decoded = self._decoded_between(usual)
        is_same = (np.clip(decoded.lengths, *usual) == np.clip(decoded.lengths, *asked)).all()
        return decoded if is_same else self._decoded_between(asked)

    def _decoded_between(self, lengths: tuple[int, int | None]) -> Decoded:
        def decode(folder: Path) -> Decoded:
            for module in ("soundfile", "soxr") if self._chosen.medium == "sound" else ():
                extras.require(module, "reading sounds")
            arguments = (self._chosen.files, self._model, lengths, folder)
            target = "samples.files.decoding.decode"
            decoded: Decoded = self._context.extras.call(target, *arguments)
            return decoded

        return self._context.once(
            ("decoded", self._sha256, lengths),
            lambda: self._context.cached((self._sha256, self.key, lengths), decode),
        )

    def what_was_cut(self, profiles: Profiles) -> str | None:
        how, items = self._model.preprocessing, self._chosen.items
        assert how is not None
        if how.medium == "text":
            tokens = self._tokens(profiles)
            cut = tokens.count_cut(items)
            return f"{cut} of {len(items)} texts were cut to {tokens.most} tokens." if cut else None
        lengths, (fewest, most) = self._decoded(profiles).lengths, self._lengths(profiles)
        said, rate = [], how.sample_rate or 1
        if most and (cut := sum(length > most for length in lengths)):
            said.append(f"{cut} of {len(items)} sounds were cut to {most / rate:g} seconds.")
        if padded := sum(length < fewest for length in lengths):
            said.append(f"{padded} sounds were padded with silence to {fewest / rate:g} seconds.")
        return " ".join(said) or None


def _refuse_pairs_for_an_embedder(chosen: Chosen, model: Model) -> None:
    """Joined, they are inputs that its engine will never get, unless the user has asked for that."""
    first, is_asked = chosen.items[0].content, model.preprocessing and model.preprocessing.columns
    is_embedder = any(tensor.name == "sentence_embedding" for tensor in model.outputs)
    if is_embedder and not is_asked and isinstance(first, tuple) and len(first) == 2:
        advice = "Put one text on each line."
        if len(chosen.read_from) == 2:
            advice = f"Name one column:  {columns_override(chosen.read_from[:1])}"
        raise TrtflowError(f"data holds pairs, but the model embeds one text at a time. {advice}")


def _class_numbers(chosen: Chosen, model: Model, context: Context) -> dict[str, int]:
    """Labels that are names get the model's numbers for them, or else their places in sorted order.

    The latter is torchvision's rule, and is used only if there is a label for every class, and the
    model has no names or the labels are ImageNet's ids.
    """
    labels, classes = chosen.labels, model.classes

    def plain(name: str) -> str:
        return " ".join(name.casefold().removesuffix(".0").replace("_", " ").split())

    numbers: dict[str, set[int]] = {}
    for number, name in enumerate(classes):
        for each in {name, *name.split(",")}:  # ImageNet's are like "tabby, tabby cat"
            numbers.setdefault(plain(each), set()).add(number)
    if all(len(numbers.get(plain(label), ())) == 1 for label in labels):
        return {label: min(numbers[plain(label)]) for label in labels}
    is_numeric = column_of(list(labels), chosen.notation, is_label=True).dtype.kind in "if"
    is_complete = model.outputs[0].shape[-1:] == (len(labels),)
    is_nameless = all(re.fullmatch(r"LABEL_\d+", name) for name in classes)
    are_ids = all(re.fullmatch(r"n\d{8}", label) for label in labels)
    are_splits = all(label.lower() in _SPLITS for label in labels)
    if is_numeric or are_splits or not (is_complete and (is_nameless or are_ids)):
        return {}
    numbered = listed((f"{label} is {at}" for at, label in enumerate(labels)), 5)
    context.note(f"data: the labels are numbered in sorted order: {numbered}.")
    return {label: at for at, label in enumerate(labels)}


def _columns(chosen: Chosen, class_numbers: dict[str, int]) -> Arrays:
    names = dict.fromkeys(name for item in chosen.items for name in item.columns)
    values = {name: [item.columns.get(name, "") for item in chosen.items] for name in names}
    if LABELS in values:
        values[LABELS] = [class_numbers.get(str(label), label) for label in values[LABELS]]
    return {
        name: column_of(column, chosen.notation, is_label=name == LABELS)
        for name, column in values.items()
    }
