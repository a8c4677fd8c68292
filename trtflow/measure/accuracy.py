"""The built-in score."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtflow.samples.cases import ROLES, Cases
from trtflow.samples.files.values import as_column
from trtflow.samples.records import LABELS, Arrays
from trtflow.system.errors import TrtflowError, listed

_IGNORED = -100  # PyTorch's label for what does not count
_ABOVE_CHANCE = 0.1  # of the way from chance to no mistake
_FEWEST_PAIRS = 20
_FEWEST_TO_MISS = 40  # a shuffled set hides so large a class once in 100,000 times
_OWN_SCORE = " For another task, write a score:  validate.score=module.function"


@dataclass(frozen=True)
class Answers:
    """The class that an output gives wherever there is a label."""

    given: np.ndarray
    labels: np.ndarray
    classes: int
    """0 for an output of labels, which does not tell."""

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.given == self.labels)) if self.labels.size else math.nan

    @property
    def mean_recall(self) -> float:
        """Unlike accuracy, it is low for an output that always gives the commonest class."""
        _, places, sizes = np.unique(self.labels, return_inverse=True, return_counts=True)
        hits = np.bincount(places, self.given == self.labels, len(sizes))
        return float(np.mean(hits / sizes)) if sizes.size else 0.0

    @property
    def doubt(self) -> str | None:
        """Why these labels seem not to be for this model, and so could excuse any engine."""
        ids, places = np.unique([self.labels, self.given], return_inverse=True)
        own, answered = places.reshape(2, -1)
        cells, counts = np.unique(own * len(ids) + answered, return_counts=True)
        labels, given = np.divmod(cells, len(ids))
        # Pairs of samples with one label agree on a wrong answer far less often than on the right one.
        pairs, sizes = counts * (counts - 1.0), np.bincount(own, minlength=len(ids))
        is_right = labels == given
        # A class that most of its own samples get is in its place, whichever others get it too.
        is_wrong = ~is_right & ~np.isin(given, given[is_right & (2 * counts > sizes[labels])])
        usual = max(pairs[is_right].sum(), (sizes * (sizes - 1.0)).sum() / 4, _FEWEST_PAIRS)
        if pairs[is_wrong].sum() > usual:
            at = int((counts * is_wrong).argmax())
            return (
                f"{counts[at]} of the {sizes[labels[at]]} samples with the label {ids[labels[at]]} get"
                f" the class {ids[given[at]]}, so the model may have its classes in another order"
            )
        classes = self.classes or max(len(ids), 2)
        chance = 1 / classes
        trials = [(chance, chance * (1 - chance))]
        if np.count_nonzero(sizes) > 1:  # common labels meet common answers more often than that
            p, q = sizes / len(own), np.bincount(answered, minlength=len(ids)) / len(own)
            chance = float(p @ q)
            variance = chance + chance**2 - float((p * q) @ (p + q))  # Fleiss's
            trials.append((chance, variance))
        for chance, variance in trials:
            luck = 3 * math.sqrt(max(variance, 1e-12) / max(len(own), 1))
            if self.accuracy < chance + min(luck, _ABOVE_CHANCE * (1 - chance)):
                return f"that is hardly above chance, which gives {chance:.2g}"
        return None


def answers(outputs: Arrays, samples: Mapping[str, np.ndarray]) -> Answers:
    """Of the first output."""
    name, output = next(iter(outputs.items()))
    if LABELS not in samples:
        raise _no_labels()
    labels = _as_numbers(samples[LABELS])
    pairs = zip(output, labels, strict=True) if output.dtype == object else [(output, labels)]
    parts = [_answers(name, *map(np.asarray, pair)) for pair in pairs]
    return Answers(
        np.concatenate([each.given for each in parts]),
        np.concatenate([each.labels for each in parts]),
        max(each.classes for each in parts),
    )


def accuracy(outputs: Arrays, samples: Mapping[str, np.ndarray]) -> float:
    return answers(outputs, samples).accuracy


def most_accurate(outputs: Arrays, samples: Mapping[str, np.ndarray]) -> str:
    """The output that holds the classes, as a model may give its features first."""
    found = {}
    for name, output in outputs.items():
        with suppress(TrtflowError):
            found[name] = answers({name: output}, samples).mean_recall
    return max(found or outputs, key=lambda name: found.get(name, 0))


def _as_numbers(labels: np.ndarray) -> np.ndarray:
    """An .npz may have the classes' numbers as text."""
    is_text = labels.ndim == 1 and all(isinstance(each, str) for each in labels)
    return as_column(labels.tolist()) if is_text else labels


def _no_labels() -> TrtflowError:
    return TrtflowError(
        "accuracy needs labels: an array or column `labels` in `data`, or a subfolder for each class."
    )


def require_labels(cases: Cases) -> None:
    """Before anything is built: each sample must have a label that the model could give."""
    found: dict[str, Any] = {}
    for case in cases.real(once=True):
        if LABELS not in case.columns:
            raise _no_labels()
        found |= dict(zip(case.rows, _as_numbers(case.columns[LABELS]), strict=True))
    if names := sorted({label for label in found.values() if isinstance(label, str)}):
        for sample in (
            sample for sample, label in found.items() if isinstance(label, str) and not label
        ):
            raise TrtflowError(f"accuracy: {sample} has no label.")
        classes = cases.model.classes
        raise TrtflowError(
            f"accuracy: not all of these labels name one class of the model: {listed(names, 10)}."
            + (f" Its classes are {listed(classes, 5)}." if classes else "")
            + "\n  Label the samples with the classes' numbers, from 0, or list the names of files' labels"
            " in the model's order as preprocess.classes."
        )
    count = max(
        max(output.shape[1], 2)
        if output.dtype.startswith("float") and len(output.shape) == 2 and output.shape[1] > 0
        else math.inf
        for output in cases.model.outputs
    )
    for sample, label in found.items():
        if np.size(label) == 1 and label != _IGNORED and not 0 <= label < count:
            last = f" to {count - 1}" if count < math.inf else ""
            raise TrtflowError(
                f"accuracy: {sample} has the label {label}, but the classes are numbered from 0{last}."
            )


def require_every_class(cases: Cases, roles: tuple[str, ...]) -> None:
    """Samples take their roles in turn, so labels that alternate could keep a class from a score."""
    columns = []
    for record in cases.records():
        if (column := record.columns.get(LABELS)) is None or math.prod(column.shape[1:]) != 1:
            return
        columns.append(column.ravel())
    if len(labels := np.concatenate(columns)) != cases.count():
        return
    scored = labels[np.isin(np.resize(ROLES, len(labels)), roles)]
    names, counts = np.unique(labels, return_counts=True)
    if unseen := sorted({*names[counts >= _FEWEST_TO_MISS]} - {*scored}):
        raise TrtflowError(
            f"data: the labels repeat every few rows, so no sample that is scored has {listed(unseen)}."
            " Those are the second or third of every four.\n  Shuffle the samples, or sort them by label."
        )


def _answers(name: str, values: np.ndarray, labels: np.ndarray) -> Answers:
    """Negative labels stand for padding. `require_labels` has refused those that can't."""
    classes = math.inf
    if labels.dtype.kind not in "fiub":
        raise TrtflowError("accuracy: the labels must be the numbers of classes.")
    if values.dtype.kind == "f" and values.size == labels.size and values.shape[1:] in ((), (1,)):
        is_probability = ((values >= 0) & (values <= 1)).all()
        values, classes = values > (0.5 if is_probability else 0), 2
    elif values.dtype.kind == "f":
        is_one_hot = labels.shape == values.shape
        if is_one_hot and ((labels == 1).sum(-1) > 1).any():
            raise TrtflowError(f"accuracy: a sample's labels name several classes.{_OWN_SCORE}")
        labels = labels.argmax(-1) if is_one_hot else labels
        # The classes are along the last axis, or as in a segmenter, along the second.
        is_second = values.ndim > 2 and values.shape[:-1] != labels.shape
        axis = 1 if is_second and values[:, 0].shape == labels.shape else -1
        values, classes = values.argmax(axis), values.shape[axis]
    if values.size != labels.size or (labels % 1).any() or (labels >= classes).any():
        raise TrtflowError(
            f'accuracy: the labels, {list(labels.shape)} of up to {labels.max()}, are no classes of "{name}".'
            + _OWN_SCORE
        )
    counts = labels.ravel() >= 0
    given, labels = (each.ravel()[counts].astype(np.int64) for each in (values, labels))
    return Answers(given, labels, 0 if classes == math.inf else int(classes))
