"""What an engine is held to, and whether it holds."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from trtflow.artifacts import Validation
from trtflow.flow.errors import listed
from trtflow.flow.typed import locate

TOLERANCES = {"fp32": 0.005, "fp16": 0.01, "bf16": 0.05}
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

    @property
    def function(self) -> Callable[..., Any] | None:
        return metric_function(self.metric) if self.metric else None

    def breaches(self, validation: Validation) -> list[str]:
        found = [
            f'output "{output.name}" has '
            + (output.problem or f"an error of {output.error:.3g}, over {self.tolerance:g}")
            + (
                " in its small values"
                if output.error > output.relative_l2 and not output.problem
                else ""
            )
            + f", on {output.worst_sample}"
            for output in validation.outputs
            if output.problem or output.error > self.tolerance
        ]
        value = validation.metric_value
        if value is not None and self.metric_min is not None and not value >= self.metric_min:
            found.append(f"{self.metric} is {value:.6g}, under {self.metric_min:g}")
        if value is not None and self.metric_max is not None and not value <= self.metric_max:
            found.append(f"{self.metric} is {value:.6g}, over {self.metric_max:g}")
        return found
