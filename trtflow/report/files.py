"""report.html and results.csv."""

import csv
from collections.abc import Sequence
from pathlib import Path

from trtflow.artifacts import spell_shapes
from trtflow.report.ranking import Row, Search
from trtflow.system import files

REPORT, TABLE = "report.html", "results.csv"
_COLUMNS = (
    "rank tied name status precision error data device shapes batch gpu_ms gpu_ms_low gpu_ms_high "
    "latency_ms latency_p99_ms throughput engine_bytes device_memory_bytes pareto failure run_id folder command scores"
)


def write(
    folder: Path,
    rows: Sequence[Row],
    title: str,
    notes: Sequence[str] = (),
    search: Search | None = None,
) -> None:
    from trtflow.report.page import render

    files.write_text(folder / REPORT, render(rows, title, notes, search))
    write_table(folder, rows)


def write_table(folder: Path, rows: Sequence[Row]) -> None:
    with (
        files.atomic(folder / TABLE) as partial,
        partial.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, _COLUMNS.split())
        writer.writeheader()
        writer.writerows({key: _inert(value) for key, value in _cells(row).items()} for row in rows)


def _cells(row: Row) -> dict[str, object]:
    result = row.result
    cells: dict[str, object] = {
        "rank": row.rank,
        "tied": row.tied,
        "name": row.name,
        "status": result.status,
        "error": row.error,
        "data": result.validation and result.validation.data,
        "pareto": row.pareto,
        "failure": result.error and " ".join(str(result.error).split()),
        "run_id": result.mlflow and result.mlflow.run_id,
        "folder": str(result.folder),
        "command": result.command,
    }
    if result.validation:
        cells["scores"] = "; ".join(f"{s.name} {s.value}" for s in result.validation.scores)
    if result.engine:
        cells |= {"precision": result.engine.precision, "engine_bytes": result.engine.bytes}
    if result.benchmark:
        point = result.benchmark.main
        cells |= {
            "device": result.benchmark.device,
            "shapes": spell_shapes(point.shapes),
            "batch": point.batch,
            "latency_ms": point.latency_ms.median,
            "latency_p99_ms": point.latency_ms.p99,
            "throughput": point.throughput,
            "device_memory_bytes": point.device_memory_bytes,
        }
        if gpu := point.gpu_ms:
            cells |= {"gpu_ms": gpu.median, "gpu_ms_low": gpu.ci_low, "gpu_ms_high": gpu.ci_high}
    return cells


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value
