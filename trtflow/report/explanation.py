"""The report.html of `pipeline=explain`."""

import math
from collections.abc import Mapping
from pathlib import Path

from trtflow.artifacts import Explanation
from trtflow.report.files import REPORT
from trtflow.report.page import template
from trtflow.system import files

_DECADES = 7  # from 1e-7, which is fp32's own rounding, to 1


def write(folder: Path, model: str, facts: Mapping[str, str], explanation: Explanation) -> Path:
    page = template("explanation.html.j2").render(
        model=model, facts=facts, explanation=explanation, decades=_DECADES, height=_height
    )
    files.write_text(folder / REPORT, page)
    return folder / REPORT


def _height(error: float) -> float:
    """In percent, on a logarithmic axis."""
    return round(100 * (1 + math.log10(min(max(error, 10**-_DECADES), 1)) / _DECADES), 2)
