"""Ranges that follow from the samples, and from what a model can take."""

import math
from collections.abc import Mapping

from trtflow.artifacts import Model, Tensor
from trtflow.graph.profiles import Bounds
from trtflow.samples.cases import Cases

MOST_ROWS = 32
_USUAL_ROWS = 8
_ROOM = 512  # tokens that a range reaches, though no sample does
_MOST_OUTPUT = 2**27  # values at the largest shape; a language model's logits can be many more


def seen(unranged: Cases, tensor: Tensor, axis: int) -> Bounds:
    """The least, the median and the largest size that the samples have."""
    sizes = sorted(
        record.inputs[tensor.name].shape[axis]
        for record in unranged.records()
        for _ in record.names or [record.label]
    )
    if unranged.axes.get(tensor.name) == axis:
        return 1, min(sizes[-1], _USUAL_ROWS), min(sizes[-1], MOST_ROWS)
    return sizes[0], sizes[len(sizes) // 2], sizes[-1]


def chosen(unranged: Cases, tensor: Tensor, axis: int) -> Bounds:
    """Wider than the samples, where the model's processor says what else may come."""
    model, dim = unranged.model, str(tensor.dims[axis])
    if unranged.axes.get(tensor.name) == axis:
        return 1, _USUAL_ROWS, MOST_ROWS
    low, usual, high = seen(unranged, tensor, axis)
    least, most = (model.processor.limits if model.processor else {}).get(dim, (low, high))
    if dim == "sequence":
        most = min(most, _ROOM)
        while most > high and _output_values(model, {"batch": MOST_ROWS, dim: most}) > _MOST_OUTPUT:
            most //= 2
    return min(low, least), usual, max(high, most)


def _output_values(model: Model, sizes: Mapping[str, int]) -> int:
    return sum(
        math.prod(sizes.get(str(dim), abs(size)) for size, dim in zip(t.shape, t.dims, strict=True))
        for t in model.outputs
    )
