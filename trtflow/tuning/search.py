"""The order of the search: precisions, then mending those that missed, then builder settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trtflow.tuning.repair import Repair
from trtflow.tuning.space import Candidate
from trtflow.tuning.trials import Trial, Trials

_MARGINS = ((1.0, 0.7), (0.4, 0.15))
_WORTH_MENDING = 0.97  # of the best score: mending only makes a candidate slower


class Search:
    def __init__(
        self,
        trials: Trials,
        repair: Callable[[Trial], Repair | None],
        variations: Sequence[Mapping[str, Any]],
        may_drop_tf32: bool,
    ) -> None:
        self._trials, self._repair = trials, repair
        self._variations, self._may_drop_tf32 = variations, may_drop_tf32
        self.blamed: dict[str, dict[str, float]] = {}

    @property
    def passed(self) -> list[Trial]:
        return [trial for trial in self._trials.done.values() if trial.passed]

    @property
    def best(self) -> Trial | None:
        return min(self.passed, key=lambda trial: trial.score, default=None)

    def run(self, precisions: Sequence[str], one_shapes: bool) -> None:
        first = [Candidate(precision, one_shapes) for precision in precisions]
        likely = first[0]
        # Settings of the likely winner are tried at once, where there are cores to spare.
        tried = self._trials.run([*first, *self._others_like(likely)])
        self._trials.run(replace(t.candidate, one_shapes=False) for t in tried if t.excess)
        missed = [
            t for t in self._trials.done.values() if t.missed_budget and not t.candidate.build
        ]
        for trial in sorted(missed, key=lambda trial: trial.error * trial.score):
            if not trial.excess and not self._trials.out_of_time:
                self._mend(trial)
        if (best := self.best) and replace(
            best.candidate, build=(), one_shapes=one_shapes
        ) != likely:
            self._trials.run(self._others_like(best.candidate))

    def _others_like(self, candidate: Candidate) -> list[Candidate]:
        varied = [candidate.with_build(**settings) for settings in self._variations]
        return [replace(candidate, one_shapes=False), *varied]

    def _could_win(self, trial: Trial) -> bool:
        return trial.score < (self.best.score if self.best else math.inf) * _WORTH_MENDING

    def _mend(self, trial: Trial) -> None:
        if not self._could_win(trial):
            return
        if trial.candidate.precision == "fp32":
            self._trials.run(self._with_exact_fp32(trial.candidate))
            return
        if (repair := self._repair(trial)) is None:
            return
        self.blamed[trial.candidate.precision] = repair.blamed
        for margins in _MARGINS:
            mended = filter(None, map(repair.candidate, margins))
            tried = self._trials.run(each for one in mended for each in self._with_exact_fp32(one))
            if any(each.passed for each in tried) or not any(map(self._could_win, tried)):
                return

    def _with_exact_fp32(self, candidate: Candidate) -> list[Candidate]:
        """TF32 rounds a product's operands as fp16 does, so a node kept in fp32 may need it off."""
        needs = self._may_drop_tf32 and candidate.precision in ("fp32", "fp16")
        return [candidate, *[candidate.with_build(tf32=False)] * needs]
