"""Running sums for each position of an output, over samples whose shapes may differ."""

import numpy as np


class Positions:
    """Arrays as large as the largest sample. Values that are not finite are left out."""

    count: np.ndarray

    def __init__(self, rank: int) -> None:
        def zeros(dtype: type = np.float64) -> np.ndarray:
            return np.zeros((0,) * rank, dtype)

        # Over every sample: their count, the squares of the model's values and of the differences,
        self.seen, self.power, self.missed = zeros(np.int32), zeros(), zeros()
        # the largest of each, and the sample with the largest difference.
        self.peak, self.peak_miss, self.worst = zeros(), zeros(), zeros(np.int32)
        # Over distinct samples: their count, the model's mean and squared deviations from it,
        self.count, self.mean, self.deviations = zeros(np.int32), zeros(), zeros()
        # the engine's first value, and whether it has given another.
        self.first, self.moves = zeros(), zeros(bool)

    def add(
        self,
        got: np.ndarray,
        right: np.ndarray,
        finite: np.ndarray,
        distinct: np.ndarray,
        first_number: int,
    ) -> None:
        """Samples lie along the first axis, and hold zeros where `finite` is false."""
        shape = right.shape[1:]
        if any(size > had for size, had in zip(shape, self.seen.shape, strict=True)):
            more = [
                (0, max(size - had, 0)) for size, had in zip(shape, self.seen.shape, strict=True)
            ]
            vars(self).update({name: np.pad(array, more) for name, array in vars(self).items()})
        here = tuple(map(slice, shape))
        miss = np.abs(got - right)
        largest = miss.max(0)
        self.seen[here] += finite.sum(0, np.int32)
        self.power[here] += _squares(right)
        self.missed[here] += _squares(miss)
        np.maximum(self.peak[here], np.abs(right).max(0), out=self.peak[here])
        numbers = first_number + (miss.argmax(0) if len(miss) > 1 else 0)
        np.copyto(self.worst[here], numbers, "unsafe", where=largest > self.peak_miss[here])
        np.maximum(self.peak_miss[here], largest, out=self.peak_miss[here])
        if distinct.all():
            self._add_distinct(here, got, right, finite)
        elif distinct.any():
            self._add_distinct(here, got[distinct], right[distinct], finite[distinct])

    def _add_distinct(
        self, here: tuple[slice, ...], got: np.ndarray, right: np.ndarray, finite: np.ndarray
    ) -> None:
        """Welford's sums, begun from the first value, so that a constant gives exactly zero."""
        if (is_new := self.count[here] == 0).any():
            np.copyto(self.mean[here], right[0], where=is_new)
            np.copyto(self.first[here], got[0], where=is_new)
        self.moves[here] |= (got != self.first[here]).any(0)
        self.count[here] += finite.sum(0, np.int32)
        offsets = (right - self.mean[here]) * finite
        total = offsets.sum(0)
        shift = total / np.maximum(self.count[here], 1)
        self.mean[here] += shift
        self.deviations[here] += np.maximum(_squares(offsets) - total * shift, 0)


def _squares(samples: np.ndarray) -> np.ndarray:
    return np.einsum("i...,i...->...", samples, samples)
