"""Every rewrite, one row each. Reading this imports neither ONNX nor any of them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from trtflow.config.precisions import FP32, precision_named
from trtflow.system.errors import unknown


@dataclass(frozen=True)
class Rewrite:
    name: str
    """Also that of its file in rewrites/."""
    needs: tuple[str, ...]
    """A graph with none of these operators has nothing for it."""
    opset: int = 13
    """The first that has the operators that it writes."""
    is_exact: bool = True
    """If not, it is used only below fp32, where rounding is larger than its error."""
    keeps_ranges: bool = True
    """Whether the tensors that weighted nodes read keep the ranges of a calibration table."""
    fewest_images: int = 0
    """It loses on a call with fewer, and so is no default for an engine that takes one."""

    def obstacle(self, precision: str) -> str | None:
        if not self.is_exact and precision == FP32:
            return "it is not exact enough for fp32"
        if not self.keeps_ranges and precision_named(precision).is_quantized:
            return f"it changes tensors that {precision} is calibrated on"
        return None


_GELU = ("Gelu", "Erf", "Tanh")
# In the order in which they run: some work on what an earlier one leaves.
_TABLE = (
    Rewrite("layer_norm", ("ReduceMean",), opset=17),
    Rewrite("gelu", _GELU, opset=20, is_exact=False),
    Rewrite("key_mask", ("Softmax",)),
    Rewrite("unread_rows", ("MatMul",)),
    Rewrite("attention", ("Softmax",)),
    Rewrite("position_bias", ("Softmax",)),
    Rewrite("rotary", ("Sin", "Cos")),
    Rewrite("heads", ("Softmax",)),
    Rewrite("qkv_bias", ("Softmax",), opset=17, keeps_ranges=False),
    Rewrite("channels", ("Conv", "MatMul", "Gemm")),
    Rewrite("token_order", ("Softmax",), opset=14),
    Rewrite("gelu_product", _GELU, opset=20),
    Rewrite("norm_rows", _GELU, opset=17),
    Rewrite("squeeze", ("ReduceMean", "GlobalAveragePool"), fewest_images=16),
    Rewrite("patches", ("Conv",)),
    Rewrite("stem", ("Conv",)),
    Rewrite("groups", ("Conv",)),
    Rewrite("shortcut", ("Conv",), keeps_ranges=False),
)
REWRITES = {row.name: row for row in _TABLE}


def usable(names: Iterable[str], precision: str, operators: Collection[str]) -> list[Rewrite]:
    """Those of them that suit this precision, and that a graph of these operators could match."""
    asked = set(names)
    return [
        row
        for row in _TABLE
        if row.name in asked
        and not row.obstacle(precision)
        and any(operator in operators for operator in row.needs)
    ]


def inexact(names: Iterable[str]) -> list[str]:
    return [name for name in names if not REWRITES[name].is_exact]


def most_deviation(precision: str) -> float:
    """Errors add as squares, so this leaves nine tenths of the default budget for rounding."""
    return 0.4 * (precision_named(precision).tolerance or 0)


def _known(name: str) -> str:
    if name not in REWRITES:
        raise ValueError(unknown("rewrite", name, REWRITES))
    return name


RewriteName = Annotated[str, AfterValidator(_known)]
