"""Judging a detector by the boxes that count."""

import numpy as np

from trtflow.artifacts import Detector
from trtflow.samples.records import Arrays
from trtflow.system.errors import TrtflowError


def counted(detector: Detector | None, got: Arrays, right: Arrays) -> tuple[Arrays, Arrays]:
    """Both sides' outputs, with zeros for the candidates that neither is confident of."""
    if detector is None or any(got[name].shape != right[name].shape for name in right):
        return got, right
    # Not `>=`, so that a NaN counts.
    ignored = np.logical_and(
        *(
            _confidence(detector, each[detector.scores]) < detector.min_confidence
            for each in (got, right)
        )
    )
    return zeroed(got, ignored), zeroed(right, ignored)


def zeroed(outputs: Arrays, places: np.ndarray) -> Arrays:
    """With zeros at these places, in each output whose first axes are theirs."""
    kept = dict(outputs)
    for name, array in outputs.items():
        if array.shape[: places.ndim] == places.shape:
            kept[name] = array.copy()
            kept[name][places] = 0
    return kept


def _confidence(detector: Detector, scores: np.ndarray) -> np.ndarray:
    values = np.asarray(scores, np.float64)
    with np.errstate(all="ignore"):
        if detector.activation == "softmax":
            if values.ndim < 2 or values.shape[-1] < 2:
                raise TrtflowError(
                    f'validate.detector: "{detector.scores}" has no axis of classes.'
                )
            powers = np.exp(values - values.max(-1, keepdims=True))
            return np.asarray(powers[..., :-1].max(-1) / powers.sum(-1))
        best = values.max(-1) if values.ndim > 2 else values
        return np.asarray(1 / (1 + np.exp(-best)) if detector.activation == "sigmoid" else best)
