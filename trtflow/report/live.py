"""A sweep in the terminal: what is running now, then the ranked table."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trtflow.records.result import Result, Tracked
from trtflow.report.files import REPORT
from trtflow.report.ranking import Row
from trtflow.report.terminal import STYLES, console, mlflow_lines, ms, table

_MOST_ROWS = 40


class SweepView:
    def __init__(self, total: int, *, quiet: bool) -> None:
        self._total, self._done = total, 0
        self._out = console()
        self._out.quiet = quiet
        self._lock = threading.Lock()
        self._running: dict[str, str] = {}
        self._live = Live(console=self._out, get_renderable=self._render, transient=True)

    def __enter__(self) -> Self:
        if self._out.is_terminal and not self._out.quiet:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    @property
    def _count(self) -> str:
        return f"{self._done}/{self._total}" if self._total else str(self._done)

    def _render(self) -> Group:
        bar = ProgressBar(self._total, self._done, width=40)
        running = table(("", ""), list(self._running.items())[:16])
        return Group(Text(f"{self._count} done"), bar, Text(), running)

    def working(self, name: str, stage: str) -> None:
        self._running[name] = stage

    def finished(self, name: str, result: Result | None) -> None:
        with self._lock:
            self._done += 1
            self._running.pop(name, None)
            status = result.status if result else "failed"
            self._out.print(f"{self._count} {status:<10} {name}", style=STYLES[status])

    def conclude(
        self, rows: Sequence[Row], folder: Path, tracked: Tracked | None, notes: Sequence[str]
    ) -> None:
        out = self._out
        out.print()
        out.print(ranked_table(rows), soft_wrap=False)
        if any(row.tied for row in rows):
            out.print("= marks a tie: the difference is inside the noise.", style="dim")
        for row in rows:
            if row.result.error:
                out.print(f"\nfailed: {row.name}\n  {row.result.error}", style="red")
        out.print()
        for note in dict.fromkeys(note for row in rows for note in row.result.notes):
            out.print(note)
        for row in rows:
            if row.best and row.result.engine:
                out.print(f"best:    {row.name}\nengine:  {row.result.engine.path}", style="green")
                if row.result.mlflow and row.result.mlflow.registered:
                    out.print(f"model:   {row.result.mlflow.registered}")
        if any(row.result.engine and row.result.status == "unverified" for row in rows):
            out.print(
                f"To verify one on a GPU:  python -m trtflow pipeline=verify engine={folder}/NUMBER"
            )
        out.print(f"report:  {folder / REPORT}")
        if tracked:
            out.print(mlflow_lines(tracked))
        for note in notes:
            out.print(note, style="yellow")


def ranked_table(rows: Sequence[Row]) -> Table:
    """The first rows, and every failure."""
    groups = {row.group for row in rows} - {""}
    checks = (row.result.validation for row in rows)
    drops = [{each.name: f"{each.drop:.3g}" for each in v.scores} if v else {} for v in checks]
    scores = list(dict.fromkeys(name for each in drops for name in each))
    lines: list[tuple[str | Text, ...]] = []
    for index, row in enumerate(rows):
        if index >= _MOST_ROWS and not row.result.error:
            continue
        result = row.result
        point = result.benchmark.main if result.benchmark else None
        lines.append((
            f"{'=' if row.tied else ''}{row.rank or ''}",
            result.folder.name[:8],
            row.name + (f" on {row.group}" if len(groups) > 1 and row.group else ""),
            Text(result.status, STYLES[result.status]),
            "-" if row.error is None else f"{row.error:.2g}",
            *(drops[index].get(name, "-") for name in scores),
            ms(point.gpu_ms if point else None),
            ms(point.latency_ms if point else None),
            f"{point.throughput:,.0f}" if point else "-",
        ))  # fmt: skip
    judged = ("error", *(f"{name} drop" for name in scores))
    made = table(
        ("rank", "folder", "variant", "status", *judged, "GPU ms", "latency ms", "samples/s"),
        lines,
        4,
    )
    if len(lines) < len(rows):
        made.caption = f"and {len(rows) - len(lines)} more in the report"
    return made
