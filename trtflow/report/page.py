"""report.html: ranked runs as one page that needs no network."""

import functools
import itertools
import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from trtflow.artifacts import Layer, Point, Score, Shape, spell_shapes
from trtflow.config.precisions import PRECISIONS
from trtflow.report import charts
from trtflow.report.charts import Chart, Datum, Link
from trtflow.report.ranking import NOISE_FLOOR, Row, Search
from trtflow.report.terminal import in_bytes

_MOST_BOLD_LINES = 8
_SLOWEST = 10
# Sizes are compared by what they came to, and the rest of these change no engine.
_NOT_THE_VARIANT = {"dims", "shapes", "profiles", "output_dir", "cache", "tracking", "register"}
_WORD = re.compile(r"(?:\[[^\]]*\]|[^\s,])+")


@dataclass(frozen=True)
class Figure:
    chart: Chart
    legend: Sequence[tuple[str, int]]


def render(
    rows: Sequence[Row], title: str, notes: Sequence[str] = (), search: Search | None = None
) -> str:
    """The page for rows from `ranking.rank`, with lines under the title."""
    results = [row.result for row in rows]
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if row.time:
            groups.setdefault(row.group, []).append(row)
    warned: dict[str, list[str]] = {}
    for row in rows:
        for warning in dict.fromkeys((*row.result.warnings, *row.result.notes)):
            warned.setdefault(warning, []).append(row.name)
    commands = [result.overrides for result in results if result.overrides]
    shared = (
        [word for word in commands[0] if all(word in each for each in commands)]
        if len(commands) > 1
        else []
    )
    devices = [result.benchmark.device for result in results if result.benchmark]
    checked_on = [result.validation.gpu for result in results if result.validation]
    return template("page.html.j2").render(
        title=title,
        notes=notes,
        search=search or Search(),
        rows=rows,
        warned=warned,
        shared=shlex.join(["python", "-m", "trtflow", *shared]) if shared else "",
        differences=[
            shlex.join(w for w in result.overrides if w not in shared) for result in results
        ],
        counts=Counter(result.status for result in results),
        bests=[row for row in rows if row.best],
        timed_on=list(dict.fromkeys(devices)),
        checked_on=list(dict.fromkeys(filter(None, checked_on))),
        samples=Counter(result.validation.data for result in results if result.validation),
        measures=sorted({row.measure for row in rows if row.time}),
        trade_offs={name: _trade_off(group) for name, group in groups.items()},
        drops={
            f"{score}, on {name}": _drops(group, score)
            for name, group in groups.items()
            for score in dict.fromkeys(score for row in group for score in _bounded_scores(row))
        },
        throughputs={name: _throughput(group) for name, group in groups.items()},
        layered=[(row, *found) for row in rows if (found := _layers(row))],
        failures=[row for row in rows if row.result.error],
    )


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        figure=_figure, error=_error, size=in_bytes, precision=_precision, shapes=spell_shapes
    )
    environment.globals.update(
        HEIGHT=charts.HEIGHT, WIDTHS=charts.WIDTHS, NOISE_FLOOR=NOISE_FLOOR, SLOWEST=_SLOWEST
    )
    return environment.get_template(name)


def _color(precision: str) -> int:
    """The same in every chart of every report. Precisions of the user's own share the last."""
    return [*PRECISIONS, precision].index(precision)


def _legend(rows: Sequence[Row]) -> list[tuple[str, int]]:
    return [(name, _color(name)) for name in sorted({_precision(row) for row in rows})]


def _timed(row: Row, y: float | None, verdict: str, *, is_filled: bool) -> Datum:
    """A run's mark in a chart of its time against `y`."""
    assert row.time is not None
    return Datum(
        row.time.median,
        y if y is not None and math.isfinite(y) else None,
        f"{row.name}\n{row.measure} {_figure(row.time.median)} ms at batch {row.batch}\n{verdict}",
        _color(_precision(row)),
        "front" if is_filled else "behind",
        row.name,
        row.best,
    )


def _trade_off(rows: Sequence[Row]) -> Figure:
    data = [
        _timed(
            row, row.error, f"error {_error(row.error)}, {row.result.status}", is_filled=row.pareto
        )
        for row in sorted(rows, key=lambda row: (not row.best, not row.pareto))
    ]
    x = charts.axis(f"{rows[0].measure} (ms)", (datum.x for datum in data))
    y = charts.axis("error", (datum.y for datum in data), log_from=10)
    front = charts.steps(datum for datum in data if datum.style == "front")
    return Figure(Chart(x, y, data, front), _legend(rows))


def _bounded_scores(row: Row) -> dict[str, Score]:
    scores = row.result.validation.scores if row.result.validation else ()
    return {score.name: score for score in scores if score.max_drop is not None}


def _drops(rows: Sequence[Row], name: str) -> Figure:
    data = []
    for row in sorted(rows, key=lambda row: not row.best):
        if score := _bounded_scores(row).get(name):
            verdict = f"{name} drops by {score.drop:.3g}, of {score.max_drop:g} allowed"
            data.append(_timed(row, max(score.drop, 0), verdict, is_filled=score.holds))
    x = charts.axis(f"{rows[0].measure} (ms)", (datum.x for datum in data))
    y = charts.axis(f"drop in {name}", (datum.y for datum in data))
    return Figure(Chart(x, y, data, ()), _legend(rows))


def _throughput(rows: Sequence[Row]) -> Figure:
    data: list[Datum] = []
    links: list[Link] = []
    for index, line in enumerate(_lines(rows)):
        color, style = _color(_precision(line[0])), "faint" if index >= _MOST_BOLD_LINES else ""
        points = sorted(
            ((row, point) for row in line for point in _points(row)), key=lambda at: at[1].batch
        )
        marks = [
            Datum(
                max(point.batch, 1),
                point.throughput,
                f"{row.name}\n{_figure(point.throughput)} samples/s at batch {point.batch}\n"
                f"{spell_shapes(point.shapes)}",
                color,
                style,
            )
            for row, point in points
        ]
        marks[-1] = replace(marks[-1], label="" if style else _shared_name(line))
        rests = [_but_batch(point.shapes) for _, point in points]
        links += [
            Link(start, end, style if before == after else f"{style} dashed")
            for (start, before), (end, after) in itertools.pairwise(zip(marks, rests, strict=True))
        ]
        data += reversed(marks)  # the first are labelled
    x = charts.batch_axis(int(datum.x) for datum in data)
    y = charts.axis("throughput (samples/s)", (datum.y for datum in data), log_from=100)
    return Figure(Chart(x, y, data, links), _legend(rows))


def _lines(rows: Sequence[Row]) -> list[list[Row]]:
    """Runs that differ only in batch size share a line, unless it has one of their sizes."""
    lines: list[list[Row]] = []
    latest: dict[tuple[bool, str], tuple[list[Row], set[int]]] = {}
    for row in rows:
        batches = {point.batch for point in _points(row)}
        key = (len(batches) > 1, _variant(row))
        if key not in latest or latest[key][1] & batches:
            latest[key] = ([], set())
            lines.append(latest[key][0])
        latest[key][0].append(row)
        latest[key][1].update(batches)
    return lines


def _variant(row: Row) -> str:
    """All that tells a run from another, but for its batch size."""
    result = row.result
    settings = sorted(item for item in result.config.items() if item[0] not in _NOT_THE_VARIANT)
    words = [word for word in _WORD.findall(row.name) if "batch" not in word.lower()]
    shapes = [each.at(corner) for each in result.profiles or () for corner in ("min", "max")]
    shapes += [point.shapes for point in _points(row)]
    sizes = sorted(set(map(_but_batch, shapes)))
    device = result.benchmark and result.benchmark.device
    return repr((settings or words, sizes, device, result.model and result.model.sha256))


def _but_batch(shapes: Mapping[str, Shape]) -> tuple[tuple[str, Shape], ...]:
    return tuple((name, shape[1:]) for name, shape in shapes.items())


def _shared_name(rows: Sequence[Row]) -> str:
    if len(rows) == 1:
        return rows[0].name
    first, *others = (_WORD.findall(row.name) for row in rows)
    shared = " ".join(word for word in first if all(word in other for other in others))
    return shared or f"{rows[0].name} and {len(others)} more"


def _layers(row: Row) -> tuple[Point, list[Layer]] | None:
    """Slowest first, at the main point if its layers were timed."""
    main = [row.result.benchmark.main] if row.result.benchmark else []
    for point in (*main, *_points(row)):
        if point.layers:
            return point, sorted(point.layers, key=lambda layer: -layer.ms)
    return None


def _points(row: Row) -> tuple[Point, ...]:
    return row.result.benchmark.points if row.result.benchmark else ()


def _precision(row: Row) -> str:
    """A run that failed before it had an engine shows the precision that was asked for."""
    engine = row.result.engine
    return engine.precision if engine else str(row.result.config.get("precision") or "")


def _figure(value: float) -> str:
    """Four significant digits, never an exponent."""
    digits = 3 - math.floor(math.log10(value)) if 0 < value < math.inf else 0
    return f"{value:,.{min(max(digits, 0), 4)}f}"


def _error(value: float | None) -> str:
    return "not checked" if value is None else f"{value:.1e}" if value else "0"
