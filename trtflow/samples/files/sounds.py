"""Sounds at the rate and the lengths that a model takes."""

from pathlib import Path

import numpy as np

from trtflow.artifacts import Model, Profiles

_SHORTEST, _LONGEST = 0.1, 30  # seconds, where no range says otherwise


def lengths_for(model: Model, profiles: Profiles) -> tuple[int, int | None]:
    """The fewest and the most samples. A processor that gives one size cuts and pads by itself."""
    how, tensor = model.preprocessing, model.inputs[0]
    assert how and how.sample_rate and model.processor
    rate, second = how.sample_rate, model.processor.gives[0]
    if not (axes := [axis for axis, dim in enumerate(second.dims) if axis and dim]):
        return 0, how.max_length
    axis, low, high = axes[0], round(_SHORTEST * rate), _LONGEST * rate
    sizes = [
        size
        for each in (p[tensor.name] for p in profiles)
        for size in (*each.min[axis : axis + 1], *each.max[axis : axis + 1])
    ] or [size for size in tensor.shape[axis : axis + 1] if size > 0]
    if sizes and second.shape[axis] == rate:  # it takes the samples themselves
        return min(sizes), max(sizes)
    return low, max(high, max(sizes, default=0) * rate // (second.shape[axis] + 1))


def open_sound(path: Path, sample_rate: int) -> np.ndarray:
    import soundfile
    import soxr

    channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    if not len(channels):
        raise ValueError("it holds no sound")
    return np.asarray(soxr.resample(channels.mean(1), rate, sample_rate))
