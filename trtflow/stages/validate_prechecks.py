"""What is wrong with the validate stage's settings, found before anything is built."""

import math
import re
from typing import Any

from trtflow.artifacts import (
    Context,
    Model,
    Network,
    Profiles,
    Settings,
    spell_shapes,
)
from trtflow.config.precisions import precision_named
from trtflow.measure.budget import (
    ACCURACY,
    BUILT_IN_METRICS,
    Budget,
    no_budget,
    paired,
    split_tolerance,
)
from trtflow.system.errors import TrtflowError, listed, unknown

_COPIES = 8  # of a call's arrays, that generating, running and comparing hold at once


def check_budget(
    settings: Settings,
    *,
    tolerance: Any,
    metric: str | None,
    metric_min: float | None,
    metric_max: float | None,
    score: tuple[str, ...],
    max_drop: tuple[float, ...],
) -> None:
    if (metric_min is not None or metric_max is not None) and not metric:
        raise TrtflowError("a bound needs its metric:  validate.metric=top1")
    if max_drop and not score:
        raise TrtflowError("max_drop needs its score:  validate.score=accuracy")
    if metric in BUILT_IN_METRICS and (metric_min or 0) > 1:
        raise TrtflowError(f"{metric} is 1 at most:  validate.metric_min=0.99")
    if score and not (settings.data or settings.engine):
        raise TrtflowError("a score needs labelled samples:  data=FILE")
    asked = Budget(0, metric, metric_min, metric_max, max_drops=paired(score, max_drop))
    if not (tolerance or tolerance == 0 or asked.is_bounded or _has_default(settings)):
        raise no_budget(settings.precision)


def _has_default(settings: Settings) -> bool:
    """A budget from the engine's record, or from the precision."""
    return bool(settings.engine or precision_named(settings.precision).tolerance)


def check_outputs(
    model: Model, *, tolerance: Any, detector: str | None, detector_scores: str | None
) -> None:
    names = [tensor.name for tensor in model.outputs]
    for name in (name for name in split_tolerance(tolerance)[1] if name not in names):
        raise TrtflowError(f"validate.tolerance: {unknown('output', name, names)}")
    if detector:
        scores_of_detector(model, detector_scores)


def check_every_output_has_a_budget(
    model: Model,
    settings: Settings,
    *,
    tolerance: Any,
    metric_min: float | None,
    metric_max: float | None,
    max_drop: tuple[float, ...],
) -> None:
    common, own = split_tolerance(tolerance)
    is_bounded = max_drop or any(each is not None for each in (common, metric_min, metric_max))
    lacking = [tensor.name for tensor in model.outputs if tensor.name not in own]
    if lacking and not (_has_default(settings) or is_bounded):
        raise no_budget(settings.precision, lacking)


def scores_of_detector(model: Model, given: str | None) -> str:
    names = [tensor.name for tensor in model.outputs]
    if given and given not in names:
        raise TrtflowError(f"validate.detector_scores: {unknown('output', given, names)}")
    alike = [name for name in names if re.search("logit|score", name, re.I)]
    found = [given] if given else [name for name in alike if name in ("logits", "scores")] or alike
    if len(found) != 1:
        raise TrtflowError(
            f"which of {listed(names)} has the classes' scores?  validate.detector_scores={names[0]}"
        )
    return found[0]


def check_labels(
    model: Model,
    network: Network,
    profiles: Profiles,
    settings: Settings,
    context: Context,
    *,
    score: tuple[str, ...],
) -> None:
    if not score:
        return
    from trtflow.measure.accuracy import require_every_class, require_labels
    from trtflow.samples.cases import cases_for

    cases = cases_for(model, network.inputs, profiles, settings.sampling, context, columns=True)
    if ACCURACY in score:
        require_labels(cases)
    if context.data_part != "all":
        require_every_class(cases, ("holdout",))
    elif precision_named(settings.precision).is_quantized:  # the others calibrate
        require_every_class(cases, ("check", "holdout"))


def check_memory(network: Network, profiles: Profiles) -> None:
    import psutil

    memory = psutil.virtual_memory().total
    for corner in profiles.corners(("max",)):
        data = [tensor for tensor in network.inputs if not tensor.is_shape_tensor]
        size = sum(4 * math.prod(corner.shapes[tensor.name]) for tensor in data)
        if size > memory / _COPIES:
            raise TrtflowError(
                f"the inputs at {spell_shapes(corner.shapes)} take {size / 1e9:,.0f} GB, over an eighth"
                " of this machine's memory.\n  Lower the max, or only build:  pipeline=build"
            )
