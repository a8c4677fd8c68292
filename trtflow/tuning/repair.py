"""Finding the few nodes whose rounding makes a candidate miss its budget."""

import bisect
import functools
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from trtflow.artifacts import Context, Model, Network, Profiles
from trtflow.config.settings import Sampling
from trtflow.graph.facts import WEIGHTED
from trtflow.measure.budget import failed_outputs, worst_output
from trtflow.measure.detections import counted
from trtflow.measure.errors import Tally
from trtflow.measure.validation import add_outputs
from trtflow.precision import tables
from trtflow.precision.sensitivity import MixedPrecisionModel
from trtflow.samples.cases import cases_for
from trtflow.system.worker import cores
from trtflow.tuning.blame import Group, blame
from trtflow.tuning.space import Candidate
from trtflow.tuning.trials import Trial

_FEWEST_MEASUREMENTS, _SECONDS = 24, 12.0
# On an H100, keeping a BERT's product in fp32 costs the time of about this many of its other nodes.
_PRODUCT_COST = 30
# Of the error that should just pass, since the CPU's is not quite the engine's.
_BOLD, _CAUTIOUS = 0.92, 0.78


class Repair:
    """Puts a trial's low nodes in order, by the error that each causes for what it costs to keep."""

    def __init__(
        self, trial: Trial, model: Model, network: Network, sampling: Sampling, context: Context
    ) -> None:
        result = trial.result
        assert result.conversion and result.validation and result.profiles
        table = result.folder / tables.FILE
        self._mixed = MixedPrecisionModel(
            network.path,
            context.cache.new_folder(),
            trial.candidate.precision,
            {each.node for each in result.conversion.kept},
            result.conversion.quantized,
            tables.read(table) if table.exists() else {},
        )
        seen_by_it = replace(context, data_part=result.config.get("data_part", "all"))
        self._cases = cases_for(
            model, network.inputs, Profiles(result.profiles), sampling, seen_by_it
        )
        self._validation = result.validation
        worst = worst_output(result.validation).worst_sample
        first = next(iter(self._cases))
        every = itertools.chain(self._cases, self._cases.between())
        found = next((case for case in every if worst in case.rows), first)
        self._samples = [self._cases.few_rows(found, worst)]
        if first.rows != found.rows:
            self._samples.append(self._cases.few_rows(first, worst))
        self._right = [self._mixed(case.inputs, ()) for case in self._samples]
        self._error = functools.cache(self._measure)
        self._order = self._ordered()

    def _measure(self, low: Group) -> float:
        tallies = [Tally(tensor.name) for tensor in self._cases.model.outputs]
        for case, right in zip(self._samples, self._right, strict=True):
            sides = counted(self._validation.detector, self._mixed(case.inputs, set(low)), right)
            add_outputs(tallies, self._cases, case, *sides)
        failed = {output.name for output in failed_outputs(self._validation)}
        errors = (each.result(by_variation=False) for each in tallies if each.name in failed)
        return max(map(self._validation.on_one_scale, errors))

    def _errors(self, groups: Sequence[Group]) -> list[float]:
        with ThreadPoolExecutor(cores()) as pool:
            return list(pool.map(self._error, groups))

    def alone(self, nodes: Sequence[str]) -> dict[str, float]:
        """The error that each of these causes when no other node is low."""
        return dict(zip(nodes, self._errors([(node,) for node in nodes]), strict=True))

    def _ordered(self) -> Group:
        nodes, started = self._mixed.nodes, time.perf_counter()
        probed = len(self.alone(list(nodes)[: cores()]))
        affordable = int(probed * _SECONDS / (time.perf_counter() - started))
        blamed = blame(list(nodes), self._errors, max(affordable, _FEWEST_MEASUREMENTS), cores())
        costs = {node: _PRODUCT_COST if op in WEIGHTED else 1 for node, op in nodes.items()}
        return tuple(sorted(nodes, key=lambda node: -(blamed[node] ** 2) / costs[node]))

    def candidates(self, missed: Trial) -> list[Candidate]:
        """The trial with more nodes kept: as many as its measured error asks for, and some more."""
        validation = missed.result.validation
        assert validation
        tolerance, now = validation.tolerance, len(missed.candidate.kept)
        bounded = (output for output in validation.outputs if not output.by_metric)
        error = max(map(validation.on_one_scale, bounded), default=0.0)
        # A missed metric says nothing of how far the error must fall.
        allowed = self._error(self._order[now:]) * (tolerance / error if error > tolerance else 0.8)
        # At first, the engine may add error of its own, which fp32 sums then take out.
        hoped = max(allowed, tolerance) if error > tolerance and not now else allowed
        counts = (self._fewest(limit, now) for limit in (hoped * _BOLD, allowed * _CAUTIOUS))
        return [replace(missed.candidate, kept=self._order[:count]) for count in counts]

    def _fewest(self, limit: float, least: int) -> int:
        """One node at least stays low."""

        def is_enough(count: int) -> bool:
            return self._error(self._order[count:]) <= limit

        return bisect.bisect_left(range(len(self._order) - 1), True, least, key=is_enough)
