"""Consoles, tables and lines that runs and sweeps share."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtflow.artifacts import Timing
from trtflow.records.result import Tracked

STYLES = {"verified": "green", "unverified": "yellow", "failed": "red", "skipped": "dim"}


def console() -> Console:
    """Markup is off: a tensor's name may hold brackets. A pipe gets lines that are not folded."""
    made = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not (made.is_terminal or made.is_jupyter):
        made.width = 240
    return made


def table(
    header: Sequence[str], rows: Iterable[Sequence[str | Text]], right_from: int = 99
) -> Table:
    made = Table(box=None, header_style="dim", show_header=any(header), pad_edge=False)
    for index, title in enumerate(header):
        made.add_column(title, justify="right" if index >= right_from else "left", overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made


def ms(timing: Timing | None) -> str:
    return f"{timing.median:.3f} ±{(timing.ci_high - timing.ci_low) / 2:.3f}" if timing else "-"


def in_bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count} B"


def resume_command(folder: Path) -> str:
    return shlex.join(["python", "-m", "trtflow", f"resume={folder}"])


def mlflow_lines(tracked: Tracked) -> str:
    uri = tracked.tracking_uri
    if uri.startswith("http"):
        view = f"{uri.rstrip('/')}/{tracked.page}"
    else:
        command = shlex.join(["mlflow", "ui", "--backend-store-uri", uri])
        view = f"{command}\n  and open http://127.0.0.1:5000/{tracked.page}"
    registered = f"\nmodel:   {tracked.registered}" if tracked.registered else ""
    return f"MLflow:  run {tracked.run_id}\n  {view}{registered}"
