"""Running candidates as the variants of a sweep in the tuning run's folder, and scoring them."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtflow.artifacts import Context, Settings, Timing, Validation
from trtflow.config.precisions import FP32
from trtflow.entry.arguments import prepare
from trtflow.entry.job import Job
from trtflow.entry.yaml_files import Tree, to_yaml
from trtflow.records.manifest import open_engine, settle
from trtflow.records.result import SWEEP_FILE, Failure, Result
from trtflow.sweeps.batch import Batch, composed_again
from trtflow.sweeps.variants import SweepRecord, Variant
from trtflow.system import files
from trtflow.system.errors import TrtflowError
from trtflow.tracking import tracker
from trtflow.tuning.configs import Configs
from trtflow.tuning.space import Candidate, Target

_HOLDOUT = "holdout"


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    result: Result
    score: float = math.inf
    """Milliseconds: a call's for latency, a sample's for throughput."""
    excess: str | None = None
    """What rules it out, such as a limit that it is over."""
    timing: Timing | None = None
    """The score as its median, with its interval."""

    @property
    def error(self) -> float:
        return self.result.validation.error if self.result.validation else math.inf

    @property
    def distance(self) -> tuple[float, float]:
        """From the budget: first by how far its scores dropped past their bounds, then by error."""
        if not (validation := self.result.validation):
            return math.inf, math.inf
        missed = (each.drop - (each.max_drop or 0) for each in validation.scores if not each.holds)
        return max(missed, default=0.0), validation.error

    @property
    def passed(self) -> bool:
        return self.result.status == "verified" and not self.excess

    @property
    def missed_budget(self) -> bool:
        """In the search. Repairing a miss on the held-out samples would let the search see them."""
        on_holdout = self.result.error and self.result.error.stage == _HOLDOUT
        return bool(self.result.validation and not self.result.validation.passed and not on_holdout)


@dataclass(frozen=True)
class Objective:
    kind: str
    targets: Sequence[Target]
    max_memory: int | None
    max_size: int | None

    def score(self, ms: Sequence[float], batches: Sequence[int]) -> float:
        """Latency is a geometric mean, so that the largest shape does not outvote the others."""
        weights = [target.weight for target in self.targets]
        if self.kind == "throughput":
            samples = sum(w * max(b, 1) for w, b in zip(weights, batches, strict=True))
            return sum(w * t for w, t in zip(weights, ms, strict=True)) / samples
        return math.exp(
            sum(w * math.log(t) for w, t in zip(weights, ms, strict=True)) / sum(weights)
        )

    def judge(self, candidate: Candidate, result: Result) -> Trial:
        if not (result.benchmark and result.engine):
            return Trial(candidate, result)
        points = result.benchmark.points
        score, low, high = (
            self.score([getattr(each.time, name) for each in points], [p.batch for p in points])
            for name in ("median", "ci_low", "ci_high")
        )
        timing = replace(points[0].time, median=score, ci_low=low, ci_high=high)
        if (
            candidate.precision != FP32
            and result.engine.precision == FP32
            and not result.conversion
        ):
            return Trial(
                candidate, result, score, f"no stage converted it to {candidate.precision}", timing
            )
        memory = max(point.device_memory_bytes or result.engine.bytes for point in points)
        limits = (
            ("max_size", self.max_size, result.engine.bytes),
            ("max_memory", self.max_memory, memory),
        )
        excess = (
            f"{used:,} bytes is over tune.{key}"
            for key, most, used in limits
            if most and used > most
        )
        return Trial(candidate, result, score, next(excess, None), timing)


class Trials:
    def __init__(
        self,
        configs: Configs,
        objective: Objective,
        settings: Settings,
        overrides: Sequence[str],
        context: Context,
        deadline: float,
    ) -> None:
        self._configs, self._objective, self._context = configs, objective, context
        self.folder, self.deadline = context.folder, deadline
        self.done: dict[Candidate, Trial] = {}
        words = prepare(overrides).overrides
        resumed = (self.folder / SWEEP_FILE).exists()
        self._record = (
            SweepRecord.read(self.folder)
            if resumed
            else SweepRecord.begun(words, (), tracks=settings.tracking.enabled, is_search=True)
        )
        self._record.write(self.folder)
        settings = replace(settings, tracking=replace(settings.tracking, log_engines="none"))
        self._batch = Batch(
            self.folder,
            settings,
            words,
            composed_again(words).whole(),
            self._working,
            lambda variant: None,
        )

    def _working(self, variant: Variant, stage: str) -> None:
        self._context.progress(f"{variant.name}: {stage}")

    @property
    def out_of_time(self) -> bool:
        return time.time() > self.deadline

    def run(self, candidates: Iterable[Candidate]) -> list[Trial]:
        """The first ever runs whatever the time; no other starts past the deadline."""
        asked = list(dict.fromkeys(candidates))
        new = [candidate for candidate in asked if candidate not in self.done]
        variants = [self._variant(each.name, self._configs.to_try(each)) for each in new]
        self._batch.run(variants, self.deadline)
        if (
            not self.done
            and variants
            and not any(variant.result(self.folder) for variant in variants)
        ):
            self._batch.run(variants[:1])
        for candidate, variant in zip(new, variants, strict=True):
            if result := variant.result(self.folder):
                self.done[candidate] = self._objective.judge(candidate, result)
        return [self.done[candidate] for candidate in asked if candidate in self.done]

    def on_holdout(self, candidate: Candidate, engine: Path) -> Result | None:
        """Verify a trial's engine on the samples that no trial has seen."""
        config = self._configs.to_check(candidate, str(engine))
        variant = self._variant(f"{candidate.name}, on the holdout", config)
        self._batch.run([variant])
        checked = variant.result(self.folder)
        if checked and checked.error and not checked.error.transient:
            self._fail(candidate, checked.error.message, checked.validation)
        return checked

    def _fail(self, candidate: Candidate, message: str, held_out: Validation | None) -> None:
        """A trial has one verdict: in its result, its manifest and MLflow."""
        self.close()  # an upload that is under way would write the old result back
        result = Result.read(self.done[candidate].result.folder)
        assert result.engine is not None
        engine = settle(open_engine(result.engine.path).judged(held_out), "failed")
        result = replace(
            result,
            status="failed",
            error=Failure(_HOLDOUT, message),
            validation=held_out or result.validation,
            engine=replace(result.engine, path=engine.path),
            mlflow=None,  # so that it is recorded again
        )
        result.write()
        self.done[candidate] = replace(self.done[candidate], result=result)

    def _variant(self, name: str, config: Tree) -> Variant:
        for variant in self._record.variants:
            if variant.name == name:
                return variant
        number = len(self._record.variants)
        saved = self.folder / str(number) / ".hydra" / "config.yaml"
        variant = Variant(
            number, name, prepare([f"config={saved}"]).overrides, Job.of(config, ()).config
        )
        files.write_text(saved, to_yaml(variant.config))
        self._record = replace(self._record, variants=(*self._record.variants, variant))
        self._record.write(self.folder)
        return variant

    def close(self) -> None:
        if to := self._batch.to:
            try:
                tracker.settle(to, self.folder)
            except TrtflowError as error:
                self._context.warn(f"the trials are not in MLflow: {error}")
