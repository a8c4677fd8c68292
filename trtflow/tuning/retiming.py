"""Timing the best trials again, in turns, so that a drift of the machine hits all alike."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from trtflow import backends
from trtflow.artifacts import Context, Corner, Model
from trtflow.config.settings import Machine, Sampling
from trtflow.measure import runners, timing
from trtflow.records.manifest import open_engine
from trtflow.report.ranking import tiers
from trtflow.samples.cases import batch_size, cases_for
from trtflow.system import gpu
from trtflow.tuning.trials import Objective, Trial

_FINALISTS, _WITHIN, _ROUNDS, _SECONDS = 3, 1.15, 7, 0.03


def order(
    passed: Sequence[Trial],
    objective: Objective,
    model: Model,
    sampling: Sampling,
    machine: Machine,
    context: Context,
) -> list[Trial]:
    """Best first. Among finalists whose times differ by less than their noise, the more accurate."""
    ranked = sorted(passed, key=lambda trial: trial.score)
    finalists = [trial for trial in ranked[:_FINALISTS] if trial.score <= ranked[0].score * _WITHIN]
    if len(finalists) < 2:
        return ranked
    scores = _scores(finalists, objective, model, sampling, machine, context)
    times = {t.candidate: timing.summarize(each) for t, each in zip(finalists, scores, strict=True)}
    again = [
        replace(trial, score=times[trial.candidate].median, timing=times[trial.candidate])
        for trial in finalists
    ]
    ordered: list[Trial] = []
    for tier in tiers(again, lambda trial: times[trial.candidate]):
        ordered += sorted(tier, key=lambda trial: trial.error)
    return ordered + ranked[len(ordered) :]


def _scores(
    finalists: Sequence[Trial],
    objective: Objective,
    model: Model,
    sampling: Sampling,
    machine: Machine,
    context: Context,
) -> list[list[float]]:
    engines = [open_engine(trial.result.folder) for trial in finalists]
    cases = cases_for(model, engines[0].manifest.inputs, engines[0].profiles, sampling, context)
    calls = [cases.at(Corner(0, "opt", target.shapes)) for target in objective.targets]
    batches = [batch_size(cases.inputs, target.shapes) for target in objective.targets]
    device = backends.create(engines[0].manifest.backend, machine).device
    with ExitStack() as stack:
        loaded = [stack.enter_context(runners.open_engine(engine, machine)) for engine in engines]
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
