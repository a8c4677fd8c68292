"""The built-in score."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtflow.samples.cases import Cases
from trtflow.samples.records import LABELS, Arrays
from trtflow.system.errors import TrtflowError, listed

_IGNORED = -100  # PyTorch's label for what does not count
_ABOVE_CHANCE = 0.1  # of the way from chance to no mistake
_FEWEST_PAIRS = 20
_OWN_SCORE = " For another task, write a score:  validate.score=module.function"


@dataclass(frozen=True)
class Answers:
    """The class that an output gives wherever there is a label."""

    given: np.ndarray
    labels: np.ndarray
    classes: int

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.given == self.labels)) if self.labels.size else math.nan

    @property
    def doubt(self) -> str | None:
        """Why these labels seem not to be for this model, and so could excuse any engine."""
        cells, counts = np.unique(self.labels * self.classes + self.given, return_counts=True)
        labels, given = np.divmod(cells, self.classes)
        # Pairs of samples with one label agree on a wrong answer far less often than on the right one.
        pairs, is_wrong = counts * (counts - 1.0), labels != given
        sizes = np.bincount(self.labels)
        usual = max(pairs[~is_wrong].sum(), (sizes * (sizes - 1.0)).sum() / 4, _FEWEST_PAIRS)
        if pairs[is_wrong].sum() > usual:
            at = int((counts * is_wrong).argmax())
            return (
                f"{counts[at]} of the {sizes[labels[at]]} samples with the label {labels[at]} get the"
                f" class {given[at]}, so the model may have its classes in another order"
            )
        chance = 1 / self.classes
        if self.accuracy < chance + _ABOVE_CHANCE * (1 - chance):
            return f"that is hardly above chance, for {self.classes} classes"
        return None


def answers(outputs: Arrays, samples: Mapping[str, np.ndarray]) -> Answers:
    """Of the first output."""
    name, output = next(iter(outputs.items()))
    if LABELS not in samples:
        raise _no_labels()
    labels = samples[LABELS]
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
            found[name] = accuracy({name: output}, samples)
    return max(found or outputs, key=lambda name: found.get(name, 0))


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
        found |= dict(zip(case.rows, case.columns[LABELS], strict=True))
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
    seen = max(given.max(initial=1), labels.max(initial=1)) + 1
    return Answers(given, labels, int(seen if classes == math.inf else classes))
