"""A run in the terminal while it works."""

import threading
import time
from pathlib import Path

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from trtflow.flow.hooks import Hook, StageRecord
from trtflow.records.result import Result
from trtflow.report.summary import summarize
from trtflow.report.terminal import STYLES, console

_LONG = 3.0


class TerminalHook(Hook):
    def __init__(self) -> None:
        self._out = console()
        self._live: Live | None = None
        self._timer: threading.Timer | None = None
        self._detail = ""

    def stage_started(self, name: str) -> None:
        self._detail, started = "", time.monotonic()
        if not self._out.is_terminal:
            self._timer = threading.Timer(_LONG, self._out.print, [f"{name:<10} working"])
            self._timer.start()
            return
        spinner = Spinner("dots")

        def render() -> Spinner:
            spinner.update(text=Text(f"{name} {time.monotonic() - started:.0f} s  {self._detail}"))
            return spinner

        self._live = Live(console=self._out, get_renderable=render, transient=True)
        self._live.start()

    def progress(self, text: str) -> None:
        self._detail = text

    def stage_finished(self, record: StageRecord) -> None:
        if self._live:
            self._live.stop()
        if self._timer:
            self._timer.cancel()
        detail = record.reason if record.status == "skipped" else f"{record.seconds:.2f} s"
        line = f"{record.name:<10} {record.status:<8} {detail}"
        self._out.print(line, style=STYLES.get(record.status))

    def run_finished(self, folder: Path) -> None:
        summarize(Result.read(folder))
