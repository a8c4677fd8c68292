"""The order of the search: precisions, repairs of those that missed, settings, then rewrites."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trtflow.config.precisions import FP16, FP32, OTHER_CALIBRATIONS, precision_named
from trtflow.tuning.repair import Repair
from trtflow.tuning.rewrites import Rewrites
from trtflow.tuning.space import Candidate
from trtflow.tuning.trials import Trial, Trials

_RETRIES = 2
_WORTH_A_TRIAL = 0.97  # of another score


class Search:
    def __init__(
        self,
        trials: Trials,
        repair: Callable[[Trial], Repair | None],
        variations: Sequence[Mapping[str, Any]],
        rewrites: Rewrites,
        *,
        screens: bool,
        may_drop_tf32: bool,
        may_widen_sums: bool,
        may_calibrate: bool,
    ) -> None:
        self._trials, self._repair = trials, repair
        self._variations, self._rewrites, self._screens = variations, rewrites, screens
        self._may_drop_tf32, self._may_widen_sums = may_drop_tf32, may_widen_sums
        self._may_calibrate = may_calibrate
        self._repairs: dict[tuple[str, str | None], Repair] = {}
        self._put_off: list[Trial] = []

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
            t for t in self._trials.done.values() if t.missed_budget and _is_plain(t.candidate)
        ]
        for trial in sorted(missed, key=lambda trial: trial.error * trial.score):
            if not trial.excess and not self._trials.out_of_time:
                self._try_to_repair(trial)
        if best := self.best:
            unvaried = replace(best.candidate, build=(), rewrites=None, left_out=())
            if replace(unvaried, one_shapes=one_shapes) != likely:
                self._trials.run(self._others_like(best.candidate, self._range_keeps_up(likely)))
        if self.best:
            self._sift_rewrites(self.best.candidate)

    def go_on(self) -> bool:
        """Repair the next calibration that missed, if there is one and there is time."""
        if not self._put_off or self._trials.out_of_time:
            return False
        self._keep_higher(self._put_off.pop(0))
        return True

    def alone(self, candidate: Candidate) -> dict[str, float]:
        """The error that each node that it keeps higher caused alone."""
        return self._repairs[candidate.precision, candidate.calibration].alone(candidate.kept)

    def _others_like(self, candidate: Candidate, range_alone: bool = True) -> list[Candidate]:
        varied = [candidate.with_build(**settings) for settings in self._variations]
        if not self._defaults_gain(candidate.precision):
            varied += [self._rewrites.with_none(candidate), self._rewrites.with_all(candidate)]
        if range_alone and not self._screens:
            varied.insert(0, replace(candidate, one_shapes=False))
        return varied

    def _defaults_gain(self, precision: str) -> bool:
        """Whether it has default rewrites, and those were clearly faster than none in some trial."""
        done = self._trials.done
        return bool(self._rewrites.defaults(precision)) and any(
            plain.score < bare.score * _WORTH_A_TRIAL
            for bare in done.values()
            if bare.candidate.rewrites == ()
            and (plain := done.get(replace(bare.candidate, rewrites=None, left_out=())))
        )

    def _sift_rewrites(self, best: Candidate) -> None:
        """Leave out one at a time, and then all those that did harm."""
        if self._defaults_gain(best.precision):
            return
        every = self._rewrites.with_all(best)
        whole, names = self._trials.done.get(every), self._rewrites.of(every)
        if not whole or len(names) < 2:
            return
        without = {self._rewrites.without(every, [name]): name for name in names}
        tried = self._trials.run(without)
        harmful = [without[t.candidate] for t in tried if t.score < whole.score * _WORTH_A_TRIAL]
        self._trials.run([self._rewrites.without(every, harmful)])

    def _range_keeps_up(self, candidate: Candidate) -> bool:
        """Whether the range alone is worth a try in another precision, going by this one."""
        done = self._trials.done
        both, alone = done.get(candidate), done.get(replace(candidate, one_shapes=False))
        return not (both and alone and both.score < alone.score * _WORTH_A_TRIAL)

    def _could_win(self, trial: Trial) -> bool:
        """A repair moves a candidate's time toward fp32's, the further the more it missed by.

        Errors add as squares. Even if half of the work caused all of the error, that share of the
        half would have to go back to fp32.
        """
        score, validation = trial.score, trial.result.validation
        wide = self._trials.done.get(Candidate(FP32, trial.candidate.one_shapes))
        is_rounded = not precision_named(trial.candidate.precision).can_overflow
        if (
            is_rounded
            and wide
            and wide.passed
            and validation
            and validation.tolerance < trial.error
        ):
            share = 1 - (validation.tolerance / trial.error) ** 2
            score += share / 2 * max(wide.score - score, 0)
        return score < (self.best.score if self.best else math.inf) * _WORTH_A_TRIAL

    def _try_to_repair(self, trial: Trial) -> None:
        if not self._could_win(trial):
            return
        if trial.candidate.precision == FP32:
            self._trials.run(self._more_exact(trial.candidate))
            return
        # Only for integers: fp8 is as exact near zero as at its peak.
        if self._may_calibrate and precision_named(trial.candidate.precision).is_integer:
            others = [replace(trial.candidate, calibration=name) for name in OTHER_CALIBRATIONS]
            tried = self._trials.run(others)
            missed = [trial, *(each for each in tried if each.missed_budget)]
            missed.sort(key=lambda each: each.distance)
            if not any(each.passed for each in tried):
                self._keep_higher(missed.pop(0))
            self._put_off += missed
        else:
            self._keep_higher(trial)

    def _keep_higher(self, trial: Trial) -> None:
        if (repair := self._repair(trial)) is None:
            return
        self._repairs[trial.candidate.precision, trial.candidate.calibration] = repair
        repaired = [each for one in repair.candidates(trial) for each in self._more_exact(one)]
        if (exact := self._rewrites.exact(trial.candidate)) != trial.candidate:
            repaired += [exact, self._rewrites.exact(repaired[-1])]
        tried = self._trials.run(repaired)
        for _ in range(_RETRIES):
            missed = [each for each in tried if each.missed_budget]
            closest = min(missed, key=lambda each: each.distance, default=None)
            if closest is None or not self._could_win(closest):
                return
            tried = self._trials.run(repair.candidates(closest))

    def _more_exact(self, candidate: Candidate) -> list[Candidate]:
        """It, and the ways to take out error that the kernels add and the CPU's measure lacks."""
        ways = [candidate]
        if self._may_widen_sums and candidate.precision == FP16:
            ways.append(replace(candidate, fp32_sums=True))
        # TF32 rounds a product's operands as fp16 does, so a node kept in fp32 may need it off.
        if self._may_drop_tf32 and candidate.precision in (FP32, FP16):
            ways.append(ways[-1].with_build(tf32=False))
        return ways


def _is_plain(candidate: Candidate) -> bool:
    return not candidate.build and candidate.rewrites is None
