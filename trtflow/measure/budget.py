"""What an engine is held to, and whether it holds."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from trtflow.artifacts import OutputError, Validation
from trtflow.flow.typed import locate
from trtflow.system.errors import apart_from, listed

BESIDE_A_METRIC = 0.25
"""For int8 and fp8, the tolerance of what the metric does not see."""
_WIDEST_TIE = 0.3
BUILT_IN_METRICS = ("top1", "cosine")


def metric_function(name: str) -> Callable[..., Any]:
    return locate(f"trtflow.measure.metrics.{name}" if name in BUILT_IN_METRICS else name)


def explanations(operators: Collection[str]) -> Iterator[str]:
    """Why a model with these operators may miss any tight budget, however right its engine."""
    if drawn := [op for op in operators if op.startswith("Random")]:
        yield f"It draws random numbers ({listed(drawn)}). Give `data` that turns that noise off."
    if "DynamicQuantizeLinear" in operators:
        yield (
            "It quantizes as it runs, so the least rounding changes its result. Build the model that"
            " it came from with precision=int8, or raise validate.tolerance."
        )


@dataclass(frozen=True)
class Budget:
    tolerance: float
    metric: str | None = None
    metric_min: float | None = None
    metric_max: float | None = None
    metric_decides: bool = False
    waived: tuple[str, ...] = ()

    @property
    def function(self) -> Callable[..., Any] | None:
        return metric_function(self.metric) if self.metric else None

    @property
    def tie_margin(self) -> float:
        """Two scores that are closer than this share of their size are nearly tied."""
        return min(3 * self.tolerance, _WIDEST_TIE)

    def breach(self, output: OutputError) -> str | None:
        if output.problem:
            found = output.problem
        elif output.error > self.tolerance and not output.by_metric:
            basis = f" {output.basis}" if output.basis else ""
            found = f"an error of {apart_from(self.tolerance, output.error, 3)}{basis}, over {self.tolerance:.15g}"
        else:
            return None
        return f'output "{output.name}" has {found}, on {output.worst_sample}'

    def metric_breach(self, value: float | None) -> str | None:
        if value is not None and self.metric_min is not None and not value >= self.metric_min:
            return f"{self.metric} is {apart_from(self.metric_min, value, 6)}, under {self.metric_min:.15g}"
        if value is not None and self.metric_max is not None and not value <= self.metric_max:
            return f"{self.metric} is {apart_from(self.metric_max, value, 6)}, over {self.metric_max:.15g}"
        return None

    def breaches(self, validation: Validation) -> list[str]:
        found = [*map(self.breach, validation.outputs), self.metric_breach(validation.metric_value)]
        return [each for each in found if each]
