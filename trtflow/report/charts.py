"""Where a chart's marks go. The page's template draws them as SVG.

Positions are percentages of the plot, so a chart fits any width and its text keeps its size.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

HEIGHT = 320
WIDTHS = {"narrow": 220, "medium": 500, "wide": 860}
"""The least plot width, in pixels, at which page.css shows each set of labels."""

_CHARACTER, _LINE, _RADIUS = 6.6, 14, 6
_MOST_LABELS, _LONGEST_LABEL = 24, 44
_MOST_TICKS = 6

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Datum:
    """`y` is None where it is unknown. Earlier data lie on top, and are labelled first."""

    x: float
    y: float | None
    tip: str
    color: int = 0
    style: str = ""
    label: str = ""
    is_best: bool = False
    """It is then labelled even where that covers other points."""


@dataclass(frozen=True)
class Link:
    start: Datum
    end: Datum
    style: str = ""


@dataclass(frozen=True)
class Axis:
    """Maps `low` to `start` and `high` to `end`. `zero` and `unknown` are lanes off the scale."""

    title: str
    low: float
    high: float
    values: tuple[float, ...]
    log: bool = False
    start: float = 3
    end: float = 97
    zero: float | None = None
    unknown: float | None = None

    def at(self, value: float | None) -> float:
        if value is None:
            return self.unknown or 0
        if self.log and value <= 0:
            return self.zero or 0
        scale = math.log if self.log else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(self.start + share * (self.end - self.start), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        lanes = [(at, text) for at, text in ((self.zero, "0"), (self.unknown, "none")) if at]
        return [(self.at(value), _tick(value)) for value in self.values] + lanes


@dataclass(frozen=True)
class Label:
    datum: Datum
    text: str
    anchor: str
    dx: int
    dy: int


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    data: Sequence[Datum]
    links: Sequence[Link]

    def labels(self, width: int) -> list[Label]:
        """Labels that cover no point and no other label at this width, and avoid lines."""

        def place(datum: Datum) -> tuple[float, float]:
            return self.x.at(datum.x) * width / 100, HEIGHT - self.y.at(datum.y) * HEIGHT / 100

        taken: list[Box] = [
            (x - _RADIUS, y - _RADIUS, x + _RADIUS, y + _RADIUS) for x, y in map(place, self.data)
        ]
        ends = [(place(link.start), place(link.end)) for link in self.links]
        lines = [(min(a, c), min(b, d), max(a, c), max(b, d)) for (a, b), (c, d) in ends]
        labels = []
        named = ((index, datum) for index, datum in enumerate(self.data) if datum.label)
        for index, datum in itertools.islice(named, _MOST_LABELS):
            (x, y), text = place(datum), _shorten(datum.label)
            # The label of a point that lies under another would seem to name that one.
            if not datum.is_best and any(_overlap((x, y, x, y), dot) for dot in taken[:index]):
                continue
            places = list(_places(datum, text, x, y))
            free = [
                (box, label)
                for box, label in places
                if box[0] >= 0 and box[2] <= width and box[3] <= HEIGHT
                if not any(_overlap(box, other) for other in taken)
            ]
            if datum.is_best and not free:
                free = [places[x > width / 2]]  # above it, toward the middle
            if free:
                box, label = min(free, key=lambda at: any(_overlap(at[0], line) for line in lines))
                taken.append(box)
                labels.append(label)
        return labels


def _places(datum: Datum, text: str, x: float, y: float) -> Iterator[tuple[Box, Label]]:
    size = len(text) * _CHARACTER
    for dy, dx in itertools.product((-11, 14, 0), (9, -9)):
        left = x + dx - (size if dx < 0 else 0)
        box = (left, y + dy - _LINE / 2, left + size, y + dy + _LINE / 2)
        yield box, Label(datum, text, "start" if dx > 0 else "end", dx, dy)


def axis(title: str, values: Iterable[float | None], *, log_from: float = 30) -> Axis:
    """Linear from 0, or logarithmic where the largest value is `log_from` times the least."""
    given = list(values)
    positive = [value for value in given if value]
    unknown, end = (97, 85) if None in given else (None, 97)
    if not positive:
        return Axis(title, 0, 1, (0,) if 0 in given else (), end=end, unknown=unknown)
    least, most = min(positive), max(positive)
    if most < least * log_from:
        step = next(step for step in _round_numbers(most / 10, most) if step * 5 >= most)
        ticks = tuple(step * index for index in range(math.ceil(most / step) + 1))
        return Axis(title, 0, ticks[-1], ticks, start=0, end=end, unknown=unknown)
    zero, start = (3, 15) if 0 in given else (None, 3)
    low, high = least / 1.5, most * 1.5
    found = [value for value in _round_numbers(low, high) if low <= value <= high]
    if len(found) > _MOST_TICKS:
        found = _thin([value for value in found if f"{value:e}".startswith("1")])
    return Axis(f"{title}, log scale", low, high, tuple(found), True, start, end, zero, unknown)


def batch_axis(batches: Iterable[int]) -> Axis:
    """Logarithmic, since batch sizes mostly double, with ticks at sizes that were run."""
    sizes = sorted(set(batches))
    low, high = sizes[0] / 1.1, sizes[-1] * 1.1
    ticks = sizes[:1]
    for size in sizes[1:]:
        if math.log(size / ticks[-1]) > math.log(high / low) / 9:
            ticks.append(size)
    return Axis("batch size, log scale", low, high, tuple(ticks), log=True)


def steps(front: Iterable[Datum]) -> list[Link]:
    """A staircase: no variant lies between two points of a front, so no slope joins them."""
    links = []
    for start, end in itertools.pairwise(sorted(front, key=lambda datum: datum.x)):
        corner = Datum(end.x, start.y, "")
        links += [Link(start, corner, "front"), Link(corner, end, "front")]
    return links


def _round_numbers(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    return [float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5)]


def _thin(values: list[float]) -> list[float]:
    return values[:: math.ceil(len(values) / _MOST_TICKS)]


def _tick(value: float) -> str:
    if 0 < value < 1e-2:
        digits, power = f"{value:.1e}".split("e")
        return f"{float(digits):g}e{int(power)}"
    if 1e3 <= value < 1e6:
        return f"{value / 1e3:g}k"
    if 1e6 <= value < 1e9:
        return f"{value / 1e6:g}M"
    return f"{value:g}"


def _shorten(text: str) -> str:
    """The middle goes, as a sweep's names may differ at either end."""
    half = _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"


def _overlap(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
