"""Timing the best trials again, in turns, so that a drift of the machine hits all alike."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from trtflow.artifacts import Context, Corner, Model, Settings
from trtflow.backends import gpu
from trtflow.manifest import open_engine
from trtflow.measure import runners, timing
from trtflow.measure.cases import batch_size, cases_for
from trtflow.report.ranking import NOISE_FLOOR
from trtflow.tuning.trials import Objective, Trial

_FINALISTS, _WITHIN, _ROUNDS, _SECONDS = 3, 1.15, 7, 0.03


def order(
    passed: Sequence[Trial],
    objective: Objective,
    model: Model,
    settings: Settings,
    context: Context,
) -> list[Trial]:
    """Best first. Among finalists whose times differ by less than their noise, the more accurate."""
    ranked = sorted(passed, key=lambda trial: trial.score)
    finalists = [trial for trial in ranked[:_FINALISTS] if trial.score <= ranked[0].score * _WITHIN]
    if len(finalists) < 2:
        return ranked
    scores = _scores(finalists, objective, model, settings, context)
    again = [
        replace(t, score=statistics.median(each)) for t, each in zip(finalists, scores, strict=True)
    ]
    fastest = min(scores, key=statistics.median)

    def key(index: int) -> tuple[bool, float, float]:
        ratios = sorted(mine / best for mine, best in zip(scores[index], fastest, strict=True))
        slower = ratios[1] > 1 and statistics.median(ratios) > 1 + NOISE_FLOOR
        return slower, again[index].score if slower else again[index].error, again[index].score

    return [again[index] for index in sorted(range(len(again)), key=key)] + ranked[len(again) :]


def _scores(
    finalists: Sequence[Trial],
    objective: Objective,
    model: Model,
    settings: Settings,
    context: Context,
) -> list[list[float]]:
    engines = [open_engine(trial.result.folder) for trial in finalists]
    cases = cases_for(model, engines[0].manifest.inputs, engines[0].profiles, settings, context)
    calls = [cases.generated(Corner(0, "opt", target.shapes)) for target in objective.targets]
    batches = [batch_size(cases.inputs, target.shapes) for target in objective.targets]
    device = gpu.find(settings.device) if settings.backend == "tensorrt" else None
    with ExitStack() as stack:
        loaded = [stack.enter_context(runners.open_engine(engine, settings)) for engine in engines]
        inputs = [runners.feed(loaded[0], case) for case in calls]
        for engine in loaded:
            for each in inputs:
                engine.warm(each)
        scores: list[list[float]] = [[] for _ in loaded]
        with gpu.alone(device):
            for _ in range(_ROUNDS):
                for engine, own in zip(loaded, scores, strict=True):
                    own.append(
                        objective.score(
                            [timing.main_ms(engine, x, _SECONDS) for x in inputs], batches
                        )
                    )
    return scores
