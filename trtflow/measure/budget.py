"""What an engine is held to, and whether it holds."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from trtflow.artifacts import Detector, Manifest, OutputError, Score, Validation
from trtflow.config.precisions import FP16, PRECISIONS, precision_named
from trtflow.flow.typed import FUNCTION, locate
from trtflow.system.errors import TrtflowError, apart_from, listed

BESIDE_A_METRIC = 0.25
"""For int8 and fp8, the tolerance of what the metric does not see."""
_WIDEST_TIE = 0.3
BUILT_IN_METRICS = ("top1", "cosine")
ACCURACY = "accuracy"


def metric_function(name: str) -> Callable[..., Any]:
    return locate(f"trtflow.measure.metrics.{name}" if name in BUILT_IN_METRICS else name)


def score_function(name: str) -> Callable[..., Any]:
    if name != ACCURACY and not FUNCTION.fullmatch(name):
        raise TrtflowError(f'"{name}" is no score. Give {ACCURACY}, or module.function')
    return locate("trtflow.measure.accuracy.accuracy" if name == ACCURACY else name)


def own_functions(stage: Mapping[str, Any]) -> list[str]:
    """The names of the user's metric and scores, in the settings of a validate stage."""
    scores = stage.get("score") or []
    names = [stage.get("metric"), *([scores] if isinstance(scores, str) else scores)]
    return [str(name) for name in names if name not in (None, ACCURACY, *BUILT_IN_METRICS)]


def split_tolerance(given: float | Sequence[str] | None) -> tuple[float | None, dict[str, float]]:
    """The common one, and those of single outputs, from a number or from items like boxes:0.05."""
    if not isinstance(given, Sequence):
        return given, {}
    found = {name: float(number) for name, _, number in (each.rpartition(":") for each in given)}
    if len(found) < len(given) or not all(0 <= value < math.inf for value in found.values()):
        raise ValueError("give each output once, with a number that is not negative")
    return found.pop("", None), found


def _as_items(given: object) -> object:
    if isinstance(given, Mapping):
        return [f"{name}:{value}" for name, value in given.items()]
    return [given] if isinstance(given, str) and ":" in given else given


Tolerance = Annotated[
    Annotated[float, Field(ge=0, allow_inf_nan=False)] | tuple[str, ...] | None,
    BeforeValidator(_as_items),
    AfterValidator(lambda given: split_tolerance(given) and given),
]
ScoreNames = tuple[Annotated[str, AfterValidator(lambda name: score_function(name) and name)], ...]
MaxDrops = tuple[Annotated[float, Field(ge=0, allow_inf_nan=False)], ...]


def paired(scores: Sequence[str], max_drops: Sequence[float]) -> dict[str, float | None]:
    if len(max_drops) not in (0, min(len(scores), 1), len(scores)):
        raise TrtflowError(
            f"max_drop has {len(max_drops)} values, for {len(scores)} scores. Give one for all, or one for each."
        )
    return dict(zip(scores, itertools.cycle(max_drops or [None]), strict=False))


def failed_outputs(validation: Validation) -> list[OutputError]:
    """Those over their tolerance, or else those of a score that dropped too far, or else all."""
    outputs = validation.outputs
    over = [each for each in outputs if each.fails(validation.tolerance_of(each.name))]
    scored = {name for score in validation.scores if not score.holds for name in score.sees}
    return over or [each for each in outputs if each.name in scored] or list(outputs)


def worst_output(validation: Validation) -> OutputError:
    return max(
        failed_outputs(validation),
        key=lambda each: (bool(each.problem), not each.by_metric, validation.on_one_scale(each)),
    )


def too_few(scores: Sequence[Score]) -> Iterator[str]:
    for score in (score for score in scores if score.is_undecided):
        span = "from {:.2g} to {:.2g}".format(*score.interval) if score.interval else "anything"
        yield (
            f"{score.samples} samples are too few to tell whether {score.name} drops by over"
            f" {score.max_drop:g}: on more like them, the drop could be {span}."
        )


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
    tolerances: dict[str, float] = field(default_factory=dict)
    max_drops: dict[str, float | None] = field(default_factory=dict)
    """By the name of each score."""
    detector: Detector | None = None

    @property
    def is_bounded(self) -> bool:
        """Whether a metric or a score has a bound."""
        bounds = (self.metric_min, self.metric_max, *self.max_drops.values())
        return any(bound is not None for bound in bounds)

    @property
    def runs_users_code(self) -> bool:
        return self.metric not in (None, *BUILT_IN_METRICS) or bool({*self.max_drops} - {ACCURACY})

    def tolerance_of(self, output: str) -> float:
        return self.tolerances.get(output, self.tolerance)

    @property
    def function(self) -> Callable[..., Any] | None:
        return metric_function(self.metric) if self.metric else None

    @property
    def tie_margin(self) -> float:
        """Two scores that are closer than this share of their size are nearly tied."""
        return min(3 * max([self.tolerance, *self.tolerances.values()]), _WIDEST_TIE)

    def breach(self, output: OutputError) -> str | None:
        tolerance = self.tolerance_of(output.name)
        if not output.fails(tolerance):
            return None
        if output.problem:
            found = output.problem
        else:
            basis = f" {output.basis}" if output.basis else ""
            found = f"an error of {apart_from(tolerance, output.error, 3)}{basis}, over {tolerance:.15g}"
        return f'output "{output.name}" has {found}, on {output.worst_sample}'

    def metric_breach(self, value: float | None) -> str | None:
        if value is not None and self.metric_min is not None and not value >= self.metric_min:
            return f"{self.metric} is {apart_from(self.metric_min, value, 6)}, under {self.metric_min:.15g}"
        if value is not None and self.metric_max is not None and not value <= self.metric_max:
            return f"{self.metric} is {apart_from(self.metric_max, value, 6)}, over {self.metric_max:.15g}"
        return None

    def breaches(self, validation: Validation) -> list[str]:
        found = [*map(self.breach, validation.outputs), self.metric_breach(validation.metric_value)]
        found += [score.breach("the model") for score in validation.scores if not score.holds]
        return [each for each in found if each]


def with_defaults(
    manifest: Manifest, asked: Budget, tolerance: float | None, metric_decides: bool | None
) -> Budget:
    """What is not given comes from the engine's record, or else from its precision."""
    default, decides = precision_named(manifest.precision).tolerance, False
    if default is None and not manifest.conversion:
        # It arrived quantized, so its reference is quantized too.
        default = PRECISIONS[FP16].tolerance
    if recorded := manifest.check:
        if recorded.metric and not asked.metric:
            raise TrtflowError(
                "this engine was held to a metric, and a record can't make trtflow run code.\n"
                f"  Name it again, with its bounds:  validate.metric={recorded.metric}"
            )
        scores = {each.name: each.max_drop for each in recorded.scores}
        if {*scores} - {ACCURACY} and not asked.max_drops:
            raise TrtflowError(
                "this engine was held to a score, and a record can't make trtflow run code.\n"
                f"  Name it again:  'validate.score=[{','.join(scores)}]'"
            )
        named = {
            name: scores.get(name) if most is None else most
            for name, most in asked.max_drops.items()
        }
        asked = replace(
            asked,
            waived=asked.waived or recorded.waived,
            tolerances=(recorded.tolerances if tolerance is None else {}) | asked.tolerances,
            max_drops=named or scores,
            detector=asked.detector or recorded.detector,
        )
        if recorded.metric and recorded.tolerance == 1:  # as 0.1.0 recorded a deciding metric
            decides = True
        else:
            default, decides = recorded.tolerance, recorded.metric_decides
    if tolerance is not None:
        default, decides = tolerance, False
    elif default is None:
        if {tensor.name for tensor in manifest.outputs} <= asked.tolerances.keys():
            default = max(asked.tolerances.values())
        elif asked.is_bounded:
            default, decides = BESIDE_A_METRIC, True
        else:
            raise no_budget(manifest.precision)
    elif not recorded and any(most is not None for most in asked.max_drops.values()):
        decides = True
    decides = decides if metric_decides is None else metric_decides
    return replace(asked, tolerance=default, metric_decides=decides)


def no_budget(precision: str, lacking: Sequence[str] = ()) -> TrtflowError:
    """`lacking` are the outputs without a tolerance, where others have one."""
    if lacking:
        return TrtflowError(
            f'{precision} has no default budget, and "{lacking[0]}" has no tolerance.'
            " Add one for the other outputs, as the first item:  'validate.tolerance=[0.05,…]'"
        )
    return TrtflowError(f"{precision} has no default budget. Give one:  validate.tolerance=0.05")
