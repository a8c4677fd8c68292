"""How far an output is from the model's. docs/validation.md gives the principles.

Each measure is a difference over a yardstick, so one tolerance bounds them all.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtflow.artifacts import OutputError
from trtflow.measure.positions import Positions

FEW = 16  # a sample with fewer values can be near zero by chance
SLACK = 10  # rounding in large values reaches their variation, and the small values beside them
_SAMPLE_SLACK = 50  # a deep network gives random inputs answers that are alike to 1%
_VALUE_SLACK = 30  # the largest of a million roundings is many times the usual one
_ALIKE = 4  # slices whose variations are within this factor
_FLOOR = 0.1  # of min(1, the output's size): what values near zero are measured against
_NOISE = 1e-6  # of its size: by this much, the model's own rounding makes an output vary
_FAINT = 1e-3  # of its size: fp16 holds no smaller variation
_CHUNK = 2**21  # values that are widened to float64 at once


@dataclass(frozen=True)
class Measure:
    error: float
    sample: int
    basis: str | None = None


class Tally:
    """Collects one output's samples, and gives the worst.

    `has_labels` is for a float output that holds labels; integers and booleans always are labels.
    """

    def __init__(self, name: str, *, has_labels: bool = False) -> None:
        self.name, self._has_labels = name, has_labels
        self.labels: list[str] = []
        self.distinct = self.values_a_sample = 0
        self.has_nan = self.is_discrete = False
        self._fault: tuple[str, str] | None = None
        self._wrong_labels = 0
        self._cosine = 1.0
        self._samples: list[np.ndarray] = []  # rows of: miss, size, values, share of wrong labels
        self._small = Measure(0.0, 0)
        self._by_rank: dict[int, Positions] = {}

    def add(
        self,
        got: np.ndarray,
        reference: np.ndarray,
        axis: int | None,
        labels: Sequence[str],
        distinct: Sequence[bool] | None = None,
    ) -> None:
        """`distinct` tells which samples are not repeats, whose sameness would hide variation."""
        if got.shape != reference.shape:
            self._fail(f"the shape {list(got.shape)}, not {list(reference.shape)}", labels[0])
            return
        is_distinct = np.ones(len(labels), bool) if distinct is None else np.array(distinct)
        if axis is None or len(labels) != got.shape[axis]:
            got, reference, axis, labels = got[None], reference[None], 0, labels[:1]
            is_distinct = np.array([is_distinct.any()])
        self.distinct += int(is_distinct.sum())
        if not got.size:
            return
        got, reference = (np.moveaxis(array, axis, 0) for array in (got, reference))
        if got.ndim == 1:
            got, reference = got[:, None], reference[:, None]
        step = max(_CHUNK // got[0].size, 1)
        for start in range(0, len(got), step):
            rows = slice(start, start + step)
            self._add_samples(got[rows], reference[rows], labels[rows], is_distinct[rows])

    def _fail(self, problem: str, label: str) -> None:
        self._fault = self._fault or (problem, label)

    def _add_samples(
        self, got: np.ndarray, right: np.ndarray, labels: Sequence[str], distinct: np.ndarray
    ) -> None:
        count, values, number = len(got), got[0].size, len(self.labels)
        self.is_discrete = got.dtype.kind in "iub"
        wrong = got != right if self.is_discrete else None  # before float64 drops digits
        got, right = np.asarray(got, np.float64), np.asarray(right, np.float64)
        finite = np.isfinite(got) & np.isfinite(right)
        if not finite.all():
            self._check_not_finite(got, right, finite, labels)
            got, right = np.where(finite, got, 0), np.where(finite, right, 0)
        if wrong is None and self._has_labels:
            wrong = _wrong_labels(got, right)
        if right.ndim not in self._by_rank:
            self._by_rank[right.ndim] = Positions(right.ndim - 1)
        self._by_rank[right.ndim].add(got, right, finite, distinct, number)
        got, right = got.reshape(count, -1), right.reshape(count, -1)
        difference = got - right
        miss, size, own = _rms(difference), _rms(right), _rms(got)
        cosines = (miss <= _FLOOR).astype(float)
        products = np.einsum("ij,ij->i", got, right) / values
        np.divide(products, size * own, out=cosines, where=size * own > 0)
        shares = np.zeros(count) if wrong is None else wrong.reshape(count, -1).mean(1)
        self._wrong_labels += 0 if wrong is None else int(wrong.sum())
        self._cosine = min(self._cosine, float(cosines.min()))
        self._samples.append(np.stack([miss, size, np.full(count, values), shares], 1))
        for errors in _below_gaps(difference, right) if miss.any() else ():
            self._small = max(self._small, _worst(errors, "in its small values", number), key=_size)
        self.labels += labels
        self.values_a_sample = max(self.values_a_sample, values)

    def _check_not_finite(
        self, got: np.ndarray, right: np.ndarray, finite: np.ndarray, labels: Sequence[str]
    ) -> None:
        self.has_nan |= bool(np.isnan(right).any())
        differs = ~(finite | (got == right) | (np.isnan(got) & np.isnan(right)))
        if differs.any():
            row = int(differs.reshape(len(got), -1).any(1).argmax())
            new = int((differs[row] & ~np.isfinite(got[row])).sum())
            what = f"{new} new" if new else f"{int(differs[row].sum())} lost"
            self._fail(f"{what} NaN or infinite values", labels[row])

    @property
    def _table(self) -> np.ndarray:
        return np.concatenate(self._samples) if self._samples else np.zeros((0, 4))

    @property
    def _positions(self) -> Positions:
        return max(self._by_rank.values(), key=lambda each: int(each.seen.sum()))

    def sample_errors(self) -> np.ndarray:
        """Each sample's difference over its size; for labels, the share that are wrong."""
        miss, size, values, shares = (self._table[:, column] for column in range(4))
        if self.is_discrete or not len(miss):
            return shares
        usual = float(np.median(size[size > 0])) if size.any() else 0.0  # a Relu gives many zeros
        yardstick = np.where(values < FEW, np.maximum(size, usual), size)
        return miss / np.where(yardstick > 0, yardstick, _FLOOR * (usual or 1))

    def _variation(self) -> tuple[float, float, float, float]:
        """The RMS of the variation between samples, of the difference and of the values; and the
        degrees of freedom. With one sample, the variation is that between its values."""
        at = self._positions
        weights: np.ndarray = at.count * (at.count > 1)
        if weights.any():
            deviations, freedom = at.deviations.sum(), np.maximum(at.count - 1, 0).sum()
        elif at.count.any():
            weights = at.count
            deviations, freedom = at.mean[weights > 0].var() * weights.sum(), weights.sum() - 1
        else:
            return 0.0, 0.0, 0.0, 0.0
        shares = weights / np.maximum(at.seen, 1)
        sums = (deviations, np.vdot(at.missed, shares), np.vdot(at.power, shares))
        variation, miss, size = (math.sqrt(each / weights.sum()) for each in sums)
        is_noise = not self.is_discrete and variation <= _NOISE * size
        return 0.0 if is_noise else variation, miss, size, float(freedom)

    @property
    def has_numbers(self) -> bool:
        return bool(self._by_rank and self._positions.seen.any())

    @property
    def is_exercised(self) -> bool:
        """Whether the model's answers here differ enough to tell a right engine from a constant."""
        if not self.has_numbers or (self.has_nan and np.mean(self._positions.seen == 0) > 0.5):
            return False
        variation, _, size, freedom = self._variation()
        is_one_value = not freedom and size > 0 and not self.is_discrete
        return variation > 0 or is_one_value

    @property
    def is_blurred(self) -> bool:
        """Whether the engine's difference is a good part of what the answers vary by."""
        return not self.is_discrete and self.share_of_variation > 1 / 5

    @property
    def is_faint(self) -> bool:
        """Whether it is blurred because it varies by too little for 16 bits to hold."""
        if not self.is_blurred:
            return False
        variation, _, size, _ = self._variation()
        return variation < _FAINT * size

    @property
    def share_of_variation(self) -> float:
        """The difference over what the answers vary by. A constant would have 1."""
        variation, miss, _, _ = self._variation() if self.has_numbers else (0, 0, 0, 0)
        return miss / variation if variation else 0.0

    def result(self, *, by_metric: bool = False, by_variation: bool = True) -> OutputError:
        """`by_metric` leaves out the measures that look closer than a whole sample."""
        errors, fault = self.sample_errors(), self._fault
        if not len(errors):
            problem, label = fault or (None, "")
            return OutputError(self.name, float(bool(fault)), 0.0, 0.0, 1.0, label, problem)
        miss, size, _, shares = self._table.T
        worst, plain = _worst(errors), float(errors.max())
        if self.is_discrete:
            plain = float((miss / np.where(size > 0, size, 1)).max())
        elif self.has_numbers and not by_metric:
            worst = max(worst, self._small, *self._closer_measures(by_variation), key=_size)
        problem, label = fault or (None, self.labels[worst.sample])
        if not problem and self._wrong_labels and not by_metric:
            problem = f"{self._wrong_labels} labels that differ where the model had no near tie"
            label = self.labels[int(shares.argmax())]
        if not problem and by_variation and self.has_numbers:
            problem = self._constant()
        return OutputError(
            self.name,
            max(1.0, plain) if fault else worst.error,
            plain,
            max(float(each.peak_miss.max()) for each in self._by_rank.values()),
            self._cosine,
            label,
            problem,
            worst.basis,
            by_metric,
        )

    def _closer_measures(self, by_variation: bool) -> Iterator[Measure]:
        at, (miss, size, *_) = self._positions, self._table.T
        whole = math.sqrt(at.power.sum() / at.seen.sum())
        floor = _FLOOR * min(1.0, whole or 1.0)
        yardstick = np.array(max(whole, floor))
        variation, _, _, freedom = self._variation()
        if variation and by_variation:
            between_values = at.mean[at.count > 0].std()
            tells = min(SLACK * math.hypot(variation, between_values), _SAMPLE_SLACK * variation)
            # A sample far from the usual size has varied by that much, whatever the others did.
            own = np.maximum(tells, SLACK * np.abs(size - np.median(size))) * _luck(1, freedom)
            yield _worst(miss / own, "against its variation")
        for axis, total in _slices(at):
            seen, length = np.maximum(total(at.seen), 1), at.seen.shape[axis]
            # The values of one sample go together, so they count as two, or as one in sixteen.
            values = np.maximum(total(at.count), 1)
            draws = np.minimum(values, np.maximum(2 * max(int(at.count.max()), 1), values / FEW))
            own = np.maximum(SLACK * _slice_sizes(at, total), floor) * _luck(length, draws)
            errors = np.sqrt(total(at.missed) / seen) / own
            index = int(errors.argmax())
            sample = at.worst.take(index, axis).flat[at.peak_miss.take(index, axis).argmax()]
            yield Measure(float(errors.max()), int(sample), _slice_name(at, axis, index))
            yardstick = np.minimum(yardstick, own)
        if at.seen.size >= FEW:
            errors = at.peak_miss / np.maximum(_VALUE_SLACK * yardstick, SLACK * at.peak)
            yield Measure(float(errors.max()), int(at.worst.flat[errors.argmax()]), "in one value")

    def _constant(self) -> str | None:
        """The problem, if the engine is no better than a constant: in all, or in a whole slice."""
        at, (variation, miss, size, freedom) = self._positions, self._variation()
        has_pairs = at.count.max() > 1
        is_no_better = miss >= variation * (1 - 1e-6) or (has_pairs and miss and not at.moves.any())
        if variation and (has_pairs or freedom >= FEW) and is_no_better:
            return (
                f"a difference of {miss:.3g} where the model's answers vary by {variation:.3g},"
                " so it is no better than a constant"
            )
        if self.is_discrete or at.count.max() < FEW // 2:
            return None
        for axis, total in _slices(at):
            own, varies = _sizes_and_variations(at, total)
            shows = (varies > _FAINT * own) & (varies > _FLOOR**2 * min(1.0, size))
            # A value that is mostly zero can be lost in rounding, the one time that it is not.
            is_stuck = shows & (total(at.moves) == 0) & (total(at.first != 0) > 0)
            if is_stuck.any():
                return f"a constant {_slice_name(at, axis, int(is_stuck.argmax()))}"
        return None


class _Total:
    """Sums an array over every axis but one, and keeps its rank."""

    def __init__(self, axis: int) -> None:
        self._axis = axis

    def __call__(self, array: np.ndarray) -> np.ndarray:
        others = tuple(axis for axis in range(array.ndim) if axis != self._axis)
        return array.sum(others, keepdims=True)


def _slices(at: Positions) -> Iterator[tuple[int, _Total]]:
    return ((axis, _Total(axis)) for axis, length in enumerate(at.seen.shape) if length > 1)


def _sizes_and_variations(at: Positions, total: _Total) -> tuple[np.ndarray, np.ndarray]:
    """For each slice: the RMS of its values, and of their variation between samples."""
    sizes = np.sqrt(total(at.power) / np.maximum(total(at.seen), 1))
    return sizes, np.sqrt(total(at.deviations) / np.maximum(total(at.count), 1))


def _slice_sizes(at: Positions, total: _Total) -> np.ndarray:
    """A slice that varies as much as the usual one is of its kind, and has at least its size.

    Of a thousand logits, some are near zero by chance, yet are rounded like the rest.
    """
    sizes, variations = _sizes_and_variations(at, total)
    is_usual = (variations > 0) & (variations * _ALIKE > np.median(variations))
    return np.where(is_usual, np.maximum(sizes, np.median(sizes)), sizes)


def _slice_name(at: Positions, axis: int, index: int) -> str:
    places = [str(index) if each == axis else ":" for each in range(at.seen.ndim)]
    return f"at [{', '.join(places)}] of its samples"


def _luck(yardsticks: int, draws: float | np.ndarray) -> np.ndarray:
    """By how much the least of some yardsticks, each from a few draws, is too small once in 100."""
    return np.asarray((100.0 * yardsticks) ** (1 / np.maximum(draws, 1)))


def _size(measure: Measure) -> float:
    return measure.error


def _worst(errors: np.ndarray, basis: str | None = None, first_number: int = 0) -> Measure:
    return Measure(float(errors.max()), first_number + int(errors.argmax()), basis)


def _rms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])


def _wrong_labels(got: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Among floats, the labels are the slices that hold only whole numbers."""
    whole = (got == np.round(got)) & (right == np.round(right))
    is_label = np.zeros_like(whole)
    for axis in range(1, whole.ndim):
        is_label |= _Total(axis)(~whole) == 0
    return is_label & (got != right)


def _below_gaps(difference: np.ndarray, right: np.ndarray) -> Iterator[np.ndarray]:
    """Each sample's error below a gap in magnitude too wide for chance, as under masked logits."""
    squares = right * right
    size = math.sqrt(squares.mean())
    exponents = squares.view(np.int64) >> 52
    counts = np.bincount(exponents.ravel())
    below = 0  # since the last such gap: those under it say nothing of the next
    for top, above in itertools.pairwise((np.flatnonzero(counts[1:]) + 1).tolist()):
        below, gap = below + counts[top], (above - top - 1) / 2  # in factors of two
        if gap >= 3 and gap * below >= 17:
            below, is_small = 0, exponents <= top
            small = math.sqrt(squares[is_small].mean())
            slack = 1 if small * 1000 < size else SLACK  # so far apart, they share no rounding
            missed = (difference * difference * is_small).sum(1) / np.maximum(is_small.sum(1), 1)
            yield np.sqrt(missed) / max(small * slack, _FLOOR * min(1.0, size))
