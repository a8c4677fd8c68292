"""How far an output is from its reference. docs/validation.md gives the reasons for each rule."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from trtflow.artifacts import OutputError

_FEW = 16  # a sample with fewer values can be near zero by chance
_APART = 10  # slices this many times smaller than the sample are judged on their own too
_UNRELATED = 1000  # and from here on as strictly as an output of their own
_FLOOR = 0.1  # of min(1, the sample's size): what errors in values near zero are measured against


@dataclass
class Tally:
    """Collects one output's samples, and gives the worst."""

    name: str
    max_abs: float = 0.0
    cosine: float = 1.0
    problem: str | None = None
    _worst: tuple[float, str] = (0.0, "")
    _relative_l2: float = 0.0
    _few: list[tuple[float, float, str]] = field(default_factory=list)

    def add(
        self, got: np.ndarray, reference: np.ndarray, axis: int | None, labels: Sequence[str]
    ) -> None:
        if got.shape != reference.shape:
            self._fail(f"the shape {list(got.shape)}, not {list(reference.shape)}", labels[0])
        elif axis is None or len(labels) != got.shape[axis]:
            self._add_sample(got, reference, labels[0])
        else:
            for pair in zip(
                np.moveaxis(got, axis, 0), np.moveaxis(reference, axis, 0), labels, strict=True
            ):
                self._add_sample(*pair)

    def _fail(self, problem: str, label: str) -> None:
        if not self.problem:
            self.problem, self._worst = problem, (math.inf, label)

    def _add_sample(self, got: np.ndarray, reference: np.ndarray, label: str) -> None:
        kind, is_pixels = got.dtype.kind, got.dtype.itemsize == 1
        if not got.size:
            return
        differs = got != reference if kind in "iub" else None  # before float64 drops digits
        got, reference = np.asarray(got, np.float64), np.asarray(reference, np.float64)
        if not (np.isfinite(got.sum()) and np.isfinite(reference.sum())):
            odd = ~(np.isfinite(got) & np.isfinite(reference))
            same = (got == reference) | (np.isnan(got) & np.isnan(reference))
            if wrong := int((odd & ~same).sum()):
                new = int((~np.isfinite(got) & ~same).sum())
                what = "new NaN or infinite" if new else "lost NaN or infinite"
                self._fail(f"{new or wrong} {what} values", label)
            got, reference = np.where(odd, 0, got), np.where(odd, 0, reference)
        difference = got - reference
        size, miss = _rms(reference), _rms(difference)
        self.max_abs = max(self.max_abs, float(np.abs(difference).max()))
        if size and (own := _rms(got)):
            self.cosine = min(self.cosine, float(np.vdot(got, reference)) / got.size / size / own)
        elif miss > _FLOOR:
            self.cosine = 0.0
        if differs is not None:
            # A label or an index is right or wrong; a pixel may be rounded the other way.
            wrong_values = np.abs(difference) > 1 if is_pixels and kind != "b" else differs
            self._note(float(wrong_values.mean()), miss / (size or 1), label)
        elif got.size < _FEW:
            self._few.append((miss, size, label))
            self._note(_small_values_error(difference, reference, size), 0, label)
        else:
            plain = miss / (size or _FLOOR)
            self._note(max(plain, _small_values_error(difference, reference, size)), plain, label)

    def _note(self, error: float, relative_l2: float, label: str) -> None:
        self._relative_l2 = max(self._relative_l2, relative_l2)
        if error > self._worst[0] or not self._worst[1]:
            self._worst = (error, label)

    def result(self) -> OutputError:
        typical = float(np.median([size for _, size, _ in self._few])) if self._few else 0.0
        for miss, size, label in self._few:
            plain = miss / (max(size, typical) or _FLOOR)
            self._note(plain, plain, label)
        error, label = self._worst
        error = max(1.0, self._relative_l2) if self.problem else error
        return OutputError(
            self.name, error, self._relative_l2, self.max_abs, self.cosine, label, self.problem
        )


def _rms(values: np.ndarray) -> float:
    return math.sqrt(np.vdot(values, values) / values.size)


def _small_values_error(difference: np.ndarray, reference: np.ndarray, size: float) -> float:
    """The worst relative error of a group of values that larger ones would drown."""
    worst = 0.0
    for small, miss in _small_groups(difference, reference, size) if size else ():
        # Rounding in the large values reaches small ones of the same origin, so those get slack.
        slack = 1 if small * _UNRELATED < size else _APART
        worst = max(worst, miss / max(small * slack, _FLOOR * min(1.0, size)))
    return worst


def _small_groups(
    difference: np.ndarray, reference: np.ndarray, size: float
) -> Iterator[tuple[float, float]]:
    """The RMS of the reference and of the difference in each group."""
    squares, misses = reference * reference, difference * difference
    for axis, length in enumerate(reference.shape):  # whole slices: scores beside boxes
        if length > 1 and reference.size >= length * _FEW // 2:
            others = tuple(other for other in range(reference.ndim) if other != axis)
            power, missed = squares.mean(others), misses.mean(others)
            for apart in (_APART, _UNRELATED):
                if (small := power * apart**2 < size**2).any():
                    yield math.sqrt(power[small].mean()), math.sqrt(missed[small].mean())
    # Single values, below a gap in magnitude that is too wide to be chance: masked logits.
    exponents = squares.reshape(-1).view(np.int64) >> 52
    counts = np.bincount(exponents)
    present = np.flatnonzero(counts[1:]) + 1
    below = 0  # since the last such gap: those under it say nothing of the next
    for top, above in itertools.pairwise(present.tolist()):
        below, gap = below + counts[top], (above - top - 1) / 2  # in factors of two
        if gap >= 3 and gap * below >= 17:
            below, small = 0, exponents <= top
            yield (
                math.sqrt(squares.reshape(-1)[small].mean()),
                math.sqrt(misses.reshape(-1)[small].mean()),
            )


def closest(got: np.ndarray, reference: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Value by value, whichever of two right answers is nearer to `got`."""
    if not got.shape == reference.shape == other.shape:
        return other if other.shape == got.shape else reference
    wide = np.asarray(got, np.float64)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(wide - other) < np.abs(wide - reference), other, reference)
