"""Overrides that might make a failed run pass, each tried by running it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from trtflow import backends
from trtflow.artifacts import Benchmark, Cause, Context, Network, NodeError, Plan, Validation
from trtflow.config.precisions import FP16, FP32, OTHER_CALIBRATIONS, precision_named
from trtflow.entry.job import Job
from trtflow.entry.yaml_files import Tree, merge, nested
from trtflow.records.result import Result
from trtflow.sweeps.replay import Replay
from trtflow.system.errors import CannotRun
from trtflow.tuning.configs import without_stage
from trtflow.tuning.repair import Repair
from trtflow.tuning.space import Candidate
from trtflow.tuning.trials import Trial

Override = dict[str, Any]
"""Values by dotted key."""
_ROUNDS = 3


def spelled(override: Override) -> tuple[str, ...]:
    def value(each: object) -> str:
        return (
            each
            if isinstance(each, str)
            else json.dumps(each, ensure_ascii=False, separators=(",", ":"))
        )

    return tuple(f"{key.removeprefix('stages.')}={value(each)}" for key, each in override.items())


class Remedies:
    """From those that cost least speed to those that cost most."""

    def __init__(self, replay: Replay, record: Result, context: Context) -> None:
        self._replay, self._record, self._context = replay, record, context
        job = Job.of(replay.config, ())
        self._stages, self._precision = job.stages, job.settings.precision
        self._backend = backends.create(job.settings.backend, replay.settings.machine)
        is_quantized = precision_named(self._precision).is_quantized
        around = self._stages.setting(Network, "around") or self._backend.around
        self._pin = around if is_quantized else FP32
        self._config = replay.config
        if timer := self._stages.giving(Benchmark):
            self._config = self._config | {
                "stages": without_stage(self._config["stages"], timer.name)
            }
        self.tried: list[tuple[Override, Result]] = []

    def find(self, cause: Cause, suspects: Sequence[NodeError]) -> Override | None:
        for override in filter(None, self._overrides(cause, suspects)):
            if all(override != earlier for earlier, _ in self.tried):
                what = f"try {len(self.tried) + 1}"
                result = self._replay.run(applied(self._config, override), what)
                self.tried.append((override, result))
                if result.validation and not result.error:
                    return override
        return None

    def _set(self, kind: type, **values: object) -> Override:
        placed = self._stages.placed(kind, values)
        return {f"stages.{stage}.{key}": own[key] for stage, own in placed.items() for key in own}

    def _pinned(self, nodes: Sequence[str]) -> Override:
        if not (nodes and self._record.conversion):
            return {}
        pins = dict.fromkeys([*(self._stages.setting(Network, self._pin) or ()), *nodes])
        return self._set(Network, **{self._pin: list(pins)})

    def _overrides(self, cause: Cause, suspects: Sequence[NodeError]) -> Iterator[Override]:
        plain = self._set(Network, rewrites=[]) if self._record.optimization else {}
        names = [each.node for each in suspects]
        if cause == "tf32":  # no pin helps, as these nodes are in fp32 already
            yield self._set(Plan, tf32=False) if self._backend.can_drop_tf32 else {}
            assert self._record.validation is not None
            tolerance = self._record.validation.tolerance
            yield {"precision": FP16} | self._set(Validation, tolerance=tolerance)
            yield {"precision": FP16}  # under its own default budget, unless the user gave one
            return
        if cause == "library" and self._backend.uses_gpu:
            if self._precision == FP16:
                yield self._set(Network, fp32_sums=True)
            if self._backend.can_drop_tf32:
                yield self._set(Plan, tf32=False)
        if cause == "quantization" and not self._stages.setting(Network, "table"):
            for method in OTHER_CALIBRATIONS:
                yield self._set(Network, calibration=method)
        if cause in ("library", "rewriting"):
            yield plain
        yield self._pinned(names[:1])
        yield self._pinned(names)
        if cause != "library" and self._record.conversion:
            with suppress(CannotRun):
                yield from self._repairs()
            yield plain
        if precision_named(self._precision).is_quantized:
            yield {"precision": FP16}
        if self._precision != FP32:
            yield {"precision": FP32}

    def _repairs(self) -> Iterator[Override]:
        """The nodes that tuning would keep higher, and more each time that those are too few."""
        model, trial = self._replay.model, Trial(Candidate(self._precision, False), self._record)
        built = self._record.network or model
        network = Network(model.path, built.inputs, built.outputs, {}, model.sha256)
        self._context.progress("finding the nodes to keep higher")
        repair = Repair(trial, model, network, self._replay.settings.sampling, self._context)
        for _ in range(_ROUNDS):
            candidate = repair.candidates(trial)[-1]
            yield self._pinned(candidate.kept)
            if not (self.tried and (result := self.tried[-1][1]).validation):
                return
            trial = Trial(candidate, result)


def applied(config: Tree, override: Override) -> Tree:
    return merge(config, nested(override))
