"""The built-in score."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtflow.samples.cases import Cases
from trtflow.samples.records import LABELS, Arrays
from trtflow.system.errors import TrtflowError, listed

_IGNORED = -100  # PyTorch's label for what does not count


def accuracy(outputs: Arrays, samples: Mapping[str, np.ndarray]) -> float:
    """How often the first output gives the label."""
    name, output = next(iter(outputs.items()))
    if LABELS not in samples:
        raise _no_labels()
    labels = samples[LABELS]
    pairs = zip(output, labels, strict=True) if output.dtype == object else [(output, labels)]
    hits = np.concatenate([_hits(name, *map(np.asarray, pair)) for pair in pairs])
    return float(hits.mean()) if hits.size else math.nan


def _no_labels() -> TrtflowError:
    return TrtflowError(
        "accuracy needs labels: an array or column `labels` in `data`, or a subfolder for each class."
    )


def require_labels(cases: Cases) -> None:
    """Before anything is built: each sample must have a label that the model could give."""
    output = cases.model.outputs[0]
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
        classes = cases.model.processor.classes if cases.model.processor else ()
        raise TrtflowError(
            f"accuracy: not all of these labels name one class of the model: {listed(names, 10)}."
            + (f" Its classes are {listed(classes, 5)}." if classes else "")
            + "\n  Label the samples with its names, or with the classes' numbers, from 0."
        )
    has_classes = (
        output.dtype.startswith("float") and len(output.shape) == 2 and output.shape[1] > 0
    )
    count = max(output.shape[1], 2) if has_classes else math.inf
    for sample, label in found.items():
        if np.size(label) == 1 and label != _IGNORED and not 0 <= label < count:
            last = f" to {count - 1}" if has_classes else ""
            raise TrtflowError(
                f"accuracy: {sample} has the label {label}, but the classes are numbered from 0{last}."
            )


def _hits(name: str, values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Negative labels stand for padding. `require_labels` has refused those that can't."""
    classes = math.inf
    if labels.dtype.kind not in "fiub":
        raise TrtflowError("accuracy: the labels must be the numbers of classes.")
    if values.dtype.kind == "f" and values.size == labels.size and values.shape[1:] in ((), (1,)):
        is_probability = ((values >= 0) & (values <= 1)).all()
        values, classes = values > (0.5 if is_probability else 0), 2
    elif values.dtype.kind == "f":
        is_one_hot = labels.shape == values.shape
        labels = labels.argmax(-1) if is_one_hot else labels
        # The classes are along the last axis, or as in a segmenter, along the second.
        is_second = values.ndim > 2 and values.shape[:-1] != labels.shape
        axis = 1 if is_second and values[:, 0].shape == labels.shape else -1
        values, classes = values.argmax(axis), values.shape[axis]
    if values.size != labels.size or (labels % 1).any() or (labels >= classes).any():
        raise TrtflowError(
            f'accuracy: the labels, {list(labels.shape)} of up to {labels.max()}, are no classes of "{name}".'
            " For another task, write a score:  validate.score=module.function"
        )
    return np.asarray((values.ravel() == labels.ravel())[labels.ravel() >= 0])
