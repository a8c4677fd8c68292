"""Where a run is worse than its baseline, and where the two can't be compared."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trtflow.artifacts import Difference, Profile, Profiles, Tensor, Timing, spell_shapes
from trtflow.measure.budget import BUILT_IN_METRICS, paired
from trtflow.records.result import Result
from trtflow.report.ranking import slower
from trtflow.system.errors import listed

_Box = dict[object, tuple[int, int]]
"""The least and the largest size of each dimension."""
_ROUNDING = 1e-6


def tensors_of(result: Result) -> list[str]:
    tensors = (*result.model.inputs, *result.model.outputs) if result.model else ()
    return [f"{tensor.name} {tensor.dtype}" for tensor in tensors]


def allowed_drops(
    new: Result, old: Result, asked: Sequence[str], given: Sequence[float]
) -> dict[str, float]:
    """For the scores that were asked for, or else the baseline's: the run's bound, or the baseline's."""
    assert new.validation and old.validation
    on_record = (*old.validation.scores, *new.validation.scores)
    bounds = {each.name: each.max_drop for each in on_record if each.max_drop is not None}
    names = asked or [each.name for each in old.validation.scores]
    drops = paired(names, given) if names else {}
    return {name: bounds.get(name, 0) if most is None else most for name, most in drops.items()}


@dataclass
class Findings:
    """Both runs must be verified."""

    facts: dict[str, str] = field(default_factory=dict)
    worse: list[str] = field(default_factory=list)
    gaps: list[tuple[Literal["timing", "range", "same_check", "same_answers"], str]] = field(
        default_factory=list
    )

    _has_scores: bool = False

    def compare_errors(self, new: Result, old: Result, growth: float, floor: float) -> None:
        assert new.validation and old.validation
        now, before = new.validation, old.validation
        self.facts["error"] = f"{now.error:.3g}, from {before.error:.3g}"
        errors = {output.name: output.error for output in before.outputs}
        # A user's own stage may give one error for all outputs.
        pairs = [(f'"{o.name}"', o.error, errors.get(o.name, before.error)) for o in now.outputs]
        grown = [
            (name, error, was)
            for name, error, was in pairs or [("the outputs", now.error, before.error)]
            if error > max(was * (1 + growth) + _ROUNDING, floor)
        ]
        if grown:
            told = listed(f"{error:.3g} in {name}, from {was:.3g}" for name, error, was in grown)
            enough = _rounded_up(max(error for _, error, _ in grown))
            self.worse.append(
                f"less accurate: its error is {told}\n"
                f"    If that is the price of a lower precision:  gate.error_floor={enough}"
            )
        if (new.data and new.data.sha256) != (old.data and old.data.sha256):
            self.gaps.append(
                (
                    "same_check",
                    "the two were checked on different samples. Verify one on the other's:"
                    "  pipeline=verify engine=RUN data=FILE recall.other_data=true",
                )
            )
        if waived := [name for name in now.waived if name not in before.waived]:
            self.gaps.append(("same_check", f"only the baseline was checked on {listed(waived)}."))

    def compare_metrics(self, new: Result, old: Result, allowed: float | None) -> None:
        assert new.validation and old.validation
        name, was = old.validation.metric, old.validation.metric_value
        if name is None or was is None:
            return
        now = new.validation.metric_value
        if new.validation.metric != name or now is None:
            gap = f"only the baseline has the metric {name}. Run it with:  validate.metric={name}"
            self.gaps.append(("same_check", gap))
            return
        self.facts[name] = f"{now:.6g}, from {was:.6g}"
        signs = _better(old, name) or _better(new, name) or (1, -1)
        drop = max(sign * (was - now) for sign in signs)
        if not drop <= (0.01 * abs(was) + _ROUNDING if allowed is None else allowed):
            advice = (
                f"\n    To allow that:  gate.metric_drop={_rounded_up(drop)}" if drop > 0 else ""
            )
            self.worse.append(f"{name} is {self.facts[name]}{advice}")

    def compare_scores(self, new: Result, old: Result, allowed: Mapping[str, float]) -> set[str]:
        """Gives the outputs that scores on the same samples have judged."""
        assert new.validation and old.validation
        scores, judged = {each.name: each for each in new.validation.scores}, set[str]()
        exceeded = {}
        self._has_scores = any(each.name in scores for each in old.validation.scores)
        for was in old.validation.scores:
            now = scores.get(was.name)
            if now is None or now.value is None or was.value is None:
                gap = f"only the baseline has the score {was.name}. Run it with:  validate.score={was.name}"
                self.gaps.append(("same_check", gap))
                continue
            self.facts[was.name] = f"{now.value:.6g}, from {was.value:.6g}"
            if now.samples != was.samples:
                self.gaps.append(("same_check", _other_share(was.name, now.samples, was.samples)))
                continue
            if (new.data and new.data.sha256) == (old.data and old.data.sha256):
                judged.update(was.sees)
            if (drop := round(was.value - now.value, 12)) > allowed[was.name]:
                self.worse.append(f"{was.name} is {self.facts[was.name]}")
                exceeded[was.name] = drop
        self._advise_drops(allowed, exceeded)
        return judged

    def _advise_drops(self, allowed: Mapping[str, float], exceeded: Mapping[str, float]) -> None:
        """One override for all scores, in which the others keep their bounds."""
        drops = [
            _rounded_up(exceeded[name]) if name in exceeded else f"{most:g}"
            for name, most in allowed.items()
        ]
        if exceeded:
            value = drops[0] if len(drops) == 1 else f"[{','.join(drops)}]"
            self.worse[-1] += f"\n    To allow that:  {shlex.quote(f'gate.max_drop={value}')}"

    def compare_answers(
        self, difference: Difference, judged: set[str], allowed: Mapping[str, float]
    ) -> None:
        """The outputs that are not `judged`, and that no score sees, must be within `allowed`."""
        self.facts["difference from the baseline"] = f"{difference.error:.3g}"
        for score in difference.scores:
            value = "no value" if score.value is None else f"{score.value:.6g}"
            self.facts[score.name] = f"{value}, from {score.reference:.6g}"
            if not score.holds:
                self.worse.append(score.breach("the baseline"))
        self._advise_drops(
            {each.name: each.max_drop or 0 for each in difference.scores},
            {e.name: e.drop for e in difference.scores if not e.holds and e.value is not None},
        )
        seen = judged.union(*(score.sees for score in difference.scores))
        unseen = (output for output in difference.outputs if output.name not in seen)
        over = (output for output in unseen if output.error > allowed[output.name])
        if worst := max(over, key=lambda output: output.error, default=None):
            scored = (
                "name a score that sees it:  gate.score=module.function"
                if self._has_scores or difference.scores
                else "use labelled samples:  gate.score=accuracy"
            )
            self.gaps.append(
                (
                    "same_answers",
                    f'it is another model, and its answers differ: by {worst.error:.3g} in "{worst.name}",'
                    f" on {worst.worst_sample}.\n    To judge the two by their task, {scored}"
                    f"\n    To allow that much:  gate.max_difference={_rounded_up(worst.error)}",
                )
            )

    def compare_numbering(self, new: Result, old: Result) -> None:
        """Each run is scored with its own tokenizer and classes, but callers keep the baseline's."""
        now, before = (each.model and each.model.preprocessing for each in (new, old))
        if now and before and (change := now.renumbered(before)):
            gap = f"it has {change}, so the baseline's callers would get wrong answers."
            self.gaps.append(("same_answers", gap))

    def compare_ranges(self, new: Result, old: Result) -> None:
        inputs = old.model.inputs if old.model else ()
        boxes = [_box(profile, inputs) for profile in new.profiles or ()]
        if lost := [each for each in old.profiles or () if not _covers(boxes, _box(each, inputs))]:
            has = Profiles(new.profiles or ()).listing.replace("\n", "\n  ")
            self.gaps.append(
                ("range", f"a narrower range: the baseline takes {lost[0]}; it has{has}")
            )

    def compare_timings(self, new: Result, old: Result, slowdown: float) -> None:
        if not (new.benchmark and old.benchmark):
            self._untimed("one of the two was not timed.")
            return
        if new.benchmark.device != old.benchmark.device:
            self._untimed(
                f"one ran on {new.benchmark.device}, the other on {old.benchmark.device}."
            )
            return
        now, before, worst = _timings(new), _timings(old), 0.0
        for shapes in (each for each in before if each in now):
            self.facts[shapes] = f"{now[shapes].median:.4g} ms, from {before[shapes].median:.4g}"
            if slower(now[shapes], before[shapes], floor=slowdown):
                self.worse.append(f"slower at {shapes}: {self.facts[shapes]}")
                worst = max(worst, now[shapes].median / before[shapes].median - 1)
        if worst:
            self.worse[-1] += f"\n    To allow that:  gate.slowdown={_rounded_up(worst)}"
        if missing := [shapes for shapes in before if shapes not in now]:
            advice, profiles = "", Profiles(new.profiles or ())
            if all(profiles.holds(point.shapes) for point in old.benchmark.points):
                word = "benchmark.shapes=[" + ",".join(f'"{each}"' for each in before) + "]"
                advice = f" Run it with:  {shlex.quote(word)}"
            self._untimed(f"it was not timed at {listed(missing)}.{advice}")

    def _untimed(self, reason: str) -> None:
        self.gaps.append(("timing", f"timings were not compared: {reason}"))


def _other_share(score: str, now: int, was: int) -> str:
    return (
        f"{score} was measured on {now} samples, and the baseline's on {was}, as calibrating and tuning"
        f" hold some back. To run both on the same:  gate.score={score}"
    )


def _timings(result: Result) -> dict[str, Timing]:
    points = result.benchmark.points if result.benchmark else ()
    return {spell_shapes(point.shapes): point.time for point in points}


def _better(result: Result, metric: str) -> tuple[int, ...]:
    """1 if more is better and -1 if less is, as its bounds tell; both, or neither."""
    if metric in BUILT_IN_METRICS:
        return (1,)
    stages = [each for each in result.config.get("stages", {}).values() if each]
    bounds = {"metric_min": 1, "metric_max": -1}
    return tuple(
        sign
        for stage in stages
        for key, sign in bounds.items()
        if stage.get("metric") == metric and stage.get(key) is not None
    )


def _rounded_up(value: float) -> str:
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return f"{(math.floor(value / unit) + 1) * unit:.2g}"


def _box(profile: Profile, inputs: Sequence[Tensor]) -> _Box:
    """Dimensions that share a name are one."""
    names = {tensor.name: tensor.dims for tensor in inputs}
    box: _Box = {}
    for each in profile.ranges:
        dims = () if each.is_shape_tensor else names.get(each.name, ())
        for axis, bounds in enumerate(zip(each.min, each.max, strict=True)):
            is_named = len(dims) == len(each.min) and dims[axis]
            box[dims[axis] if is_named else (each.name, len(each.min), axis)] = bounds
    return box


def _covers(boxes: Sequence[_Box], wanted: _Box) -> bool:
    """What the first box leaves of `wanted` must lie in the others."""
    if not boxes:
        return False
    first, others = boxes[0], boxes[1:]
    if first.keys() != wanted.keys() or any(
        first[key][0] > high or first[key][1] < low for key, (low, high) in wanted.items()
    ):
        return _covers(others, wanted)
    rest = dict(wanted)
    for key, (least, most) in first.items():
        low, high = rest[key]
        outside = [(a, b) for a, b in ((low, least - 1), (most + 1, high)) if a <= b]
        if not all(_covers(others, rest | {key: piece}) for piece in outside):
            return False
        rest[key] = (max(low, least), min(high, most))
    return True
