"""Ready-made metrics for `validate.metric`. Each takes a call's outputs and their reference."""

import numpy as np

from trtflow.samples.records import Arrays


def top1(outputs: Arrays, reference: Arrays) -> float:
    """How often the largest value along the last axis of the first output is the same one."""
    name = next(iter(reference))
    return float(np.mean(outputs[name].argmax(-1) == reference[name].argmax(-1)))


def cosine(outputs: Arrays, reference: Arrays) -> float:
    """The mean cosine similarity of the first output's samples."""
    name = next(iter(reference))
    got, right = (
        np.asarray(arrays[name], np.float64).reshape(len(np.atleast_2d(arrays[name])), -1)
        for arrays in (outputs, reference)
    )
    sizes = np.linalg.norm(got, axis=1) * np.linalg.norm(right, axis=1)
    same = (got == right).all(axis=1).astype(float)
    return float(np.divide((got * right).sum(axis=1), sizes, out=same, where=sizes > 0).mean())
