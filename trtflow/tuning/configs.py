"""The configs of a search's trials and of its winner, made from the tuning run's own.

Stages are found by what they give. One that lacks a setting is tuned without it.
"""

from collections.abc import Sequence

from trtflow.artifacts import (
    Benchmark,
    Network,
    Plan,
    Profiles,
    Validation,
    spell_shapes,
)
from trtflow.config.precisions import FP32, precision_named
from trtflow.entry.yaml_files import Tree, merge
from trtflow.flow.runner import Invocation, Revision
from trtflow.flow.wiring import Pipeline
from trtflow.graph.profiles import spell_profile
from trtflow.measure.budget import split_tolerance
from trtflow.system.errors import TrtflowError
from trtflow.tuning.space import Candidate, Target, one_shape_profiles

TOLERANCE = 0.01
_UNPLACED = {"after": None, "before": None}


class Configs:
    def __init__(
        self,
        invocation: Invocation,
        profiles: Profiles,
        targets: Sequence[Target],
        around: str,
        *,
        screens: bool,
    ) -> None:
        """With `screens`, trials have only the one-shape profiles, and only the winner the range."""
        self.screens = screens
        tuner = invocation.stages.giving(Revision)
        self.stages = Pipeline(stage for stage in invocation.stages if stage is not tuner)
        self._profiles, self._targets = profiles, targets
        self._around = self.stages.setting(Network, "around") or around
        validator, timer = self.stages.giving(Validation), self.stages.giving(Benchmark, "shapes")
        if not validator:
            raise TrtflowError("tuning needs a stage that gives a Validation, such as validate.")
        if not timer:
            raise TrtflowError(
                "tuning needs a stage that gives a Benchmark and has the setting `shapes`, as"
                " benchmark does, to time each trial at the shapes that matter."
            )
        self._validator, self._timer = validator, timer
        stages = without_stage(invocation.config["stages"], tuner.name if tuner else "")
        budget = self._one_budget()
        self.budget = {**validator.settings, **budget.get(validator.name, {})}
        stages = merge(stages, budget)
        alone = {"pipeline": "default", "config": None, "register": None}
        self._base = invocation.config | alone | {"stages": stages}

    def _one_budget(self) -> Tree:
        """For every precision."""
        asked = self._validator.settings
        common, own = split_tolerance(asked.get("tolerance"))
        if common is not None:
            return {}
        budget: Tree = {"tolerance": [*asked["tolerance"], str(TOLERANCE)] if own else TOLERANCE}
        bounds = (asked.get("metric_min"), asked.get("metric_max"), *asked.get("max_drop", ()))
        is_bounded = any(bound is not None for bound in bounds)
        if is_bounded and asked.get("metric_decides") is None:
            budget["metric_decides"] = True
        return self.stages.placed(Validation, budget)

    def pin_for(self, precision: str) -> str:
        """The setting that keeps nodes of this precision higher."""
        return self._around if precision_named(precision).is_quantized else FP32

    def profiles_of(self, candidate: Candidate) -> Profiles:
        added = one_shape_profiles(self._profiles, self._targets) if candidate.one_shapes else ()
        return Profiles((*self._profiles, *added))

    @property
    def of_trials(self) -> Profiles:
        """The profiles that hold all of a trial's shapes."""
        screened = tuple(one_shape_profiles(Profiles(()), self._targets))
        return Profiles(screened) if self.screens else self._profiles

    def to_build(self, candidate: Candidate) -> Tree:
        pin = self.pin_for(candidate.precision)
        conversion: Tree = {pin: [*(self.stages.setting(Network, pin) or ()), *candidate.kept]}
        if candidate.fp32_sums:
            conversion["fp32_sums"] = True
        if candidate.calibration:
            conversion["calibration"] = candidate.calibration
        if candidate.rewrites is not None:
            conversion["rewrites"] = list(candidate.rewrites)
        shapes = {"shapes": [spell_shapes(target.shapes) for target in self._targets]}
        config = self._base
        for kind, values in (
            (Network, conversion),
            (Plan, dict(candidate.build)),
            (Benchmark, shapes),
        ):
            config = merge(config, {"stages": self.stages.placed(kind, values)})
        spelled = [spell_profile(profile) for profile in self.profiles_of(candidate)]
        return config | {
            "precision": candidate.precision,
            "dims": {},
            "shapes": {},
            "profiles": spelled,
        }

    def to_try(self, candidate: Candidate) -> Tree:
        """It is timed first, so that a miss of the budget shows whether a repair could pay."""
        order = list(self.stages)
        if all(need.kind is not Validation for need in self._timer.takes):
            first = min(order.index(self._validator), order.index(self._timer))
            order.insert(first, order.pop(order.index(self._timer)))
        ahead = [None, *(stage.name for stage in order)]
        placed = {
            s.name: _UNPLACED | {"after": name} for s, name in zip(order, ahead, strict=False)
        }
        quick = self.stages.placed(Benchmark, {"warmup": 0.03, "seconds": 0.08})
        config = self.to_build(candidate)
        if self.screens:
            config["profiles"] = list(map(spell_profile, self.of_trials))
        return merge(config, {"data_part": "search", "stages": merge(placed, quick)})

    def to_check(self, candidate: Candidate, engine: str) -> Tree:
        """A trial's engine, on the samples that no trial has seen."""
        config, name = self.to_build(candidate), self._validator.name
        stages = {
            "recall": {"_target_": "trtflow.stages.recall.recall"},
            name: config["stages"][name] | _UNPLACED,
        }
        return config | {"engine": engine, "data_part": "holdout", "stages": stages}


def without_stage(stages: Tree, name: str) -> Tree:
    """Stages that were placed beside it take its place."""
    place = _UNPLACED | {key: stages.get(name, {}).get(key) for key in _UNPLACED}
    return {
        other: stage | place if stage and name in map(stage.get, _UNPLACED) else stage
        for other, stage in stages.items()
        if other != name
    }
