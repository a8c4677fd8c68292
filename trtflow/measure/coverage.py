"""What the calls so far have exercised, and which further calls could reach the rest."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from trtflow.artifacts import Context
from trtflow.graph.cached import facts_of
from trtflow.measure.errors import FEW, Tally
from trtflow.samples.cases import Case, Cases
from trtflow.samples.probes import Probes
from trtflow.samples.records import Arrays
from trtflow.system.errors import TrtflowError, listed, unknown

if TYPE_CHECKING:
    from trtflow.graph.branches import Conditions

_LABELS = 64  # to see a yes or no that is wrong one time in ten
_FEWEST_SAMPLES = FEW // 2


def with_likely_further(planned: Iterable[Case], cases: Cases, context: Context) -> Iterator[Case]:
    """The planned calls, and then those that `Coverage` adds where random samples are too few."""
    samples = 0
    for case in planned:
        samples += len(case.rows) or 1
        yield case
    probes = Probes(cases, 0)
    is_random = facts_of(cases.model.path, context).is_random
    while samples < _FEWEST_SAMPLES and not (cases.data or is_random):
        samples += len((case := probes.another()).rows) or 1
        yield case


class Coverage:
    """Only what depends on the inputs' values has to be exercised, and not what is `waived`."""

    def __init__(
        self, cases: Cases, tallies: Mapping[str, Tally], waived: Collection[str], context: Context
    ) -> None:
        self._cases, self._tallies, self._context = cases, tallies, context
        facts = facts_of(cases.model.path, context)
        for name in waived:
            if name not in (known := [*tallies, *facts.branches]):
                raise TrtflowError(f"validate.waive: {unknown('output or If node', name, known)}")
        largest = [profile.at("max") for profile in cases.profiles]
        free = {
            tensor.name
            for tensor in cases.inputs
            if not tensor.is_shape_tensor and any(math.prod(each[tensor.name]) for each in largest)
        }

        def wanted(sources: Mapping[str, frozenset[str]]) -> dict[str, frozenset[str]]:
            return {
                name: found & free
                for name, found in sources.items()
                if found & free and name not in waived
            }

        self._ifs = wanted(facts.branches)
        self._outputs = wanted(
            {t.name: facts.sources[t.name] for t in cases.model.outputs if 0 not in t.shape}
        )
        self._untaken = {(name, side) for name in self._ifs for side in ("then", "else")}
        self._real_has_numbers: set[bool] = set()
        self._has_expected, self._is_random = False, facts.is_random

    @functools.cached_property
    def _conditions(self) -> "Conditions":
        from trtflow.graph.branches import Conditions

        return Conditions(self._cases.model.path, self._ifs, self._context.cache.new_folder())

    def note(self, case: Case, right: Arrays, *, model_runs: bool) -> None:
        if not case.generated:
            arrays = (array for array in right.values() if array.size)
            self._real_has_numbers |= {not np.isnan(array).all() for array in arrays}
        self._has_expected |= bool(case.expected)
        if self._untaken and model_runs:
            self._untaken -= self._conditions.taken(case.inputs)

    def is_faint(self, name: str) -> bool:
        """On real samples, a variation that the engine loses is its fault, however small."""
        return not self._cases.data and self._tallies[name].is_faint

    def _idle_outputs(self) -> list[str]:
        return [n for n in self._outputs if not self._tallies[n].is_exercised or self.is_faint(n)]

    def _outputs_to_reach(self) -> list[str]:
        """Random inputs of one scale can also move a right engine by little more than its rounding."""
        blurred = (n for n in self._outputs if not self._cases.data and self._tallies[n].is_blurred)
        return [*self._idle_outputs(), *blurred]

    def _needs_more_samples(self) -> bool:
        """Real samples are added to only where a few values are too few to judge by."""
        for tally in (self._tallies[name] for name in self._outputs):
            has_few_labels = tally.is_discrete and tally.distinct * tally.values_a_sample < _LABELS
            if has_few_labels and tally.values_a_sample and not self._cases.data:
                return True
            if tally.values_a_sample < FEW and not self._has_expected:
                if tally.distinct < (_FEWEST_SAMPLES if self._cases.data else FEW):
                    return True
            elif not self._cases.data and tally.distinct < _FEWEST_SAMPLES:
                return True
        return False

    def _has_label_output(self) -> bool:
        return any(self._tallies[name].is_discrete for name in self._outputs)

    def further_cases(self, largest_float: float) -> Iterator[Case]:
        """Each must be tallied and noted before the next is asked for."""
        if self._is_random:  # only the user's own samples turn its noise off
            return
        probes = Probes(self._cases, largest_float)
        for _ in range(_LABELS if self._has_label_output() else FEW):
            if not self._needs_more_samples():
                break
            yield probes.another()
        sources = [self._outputs[name] for name in self._outputs_to_reach()]
        sources += [self._ifs[name] for name, _ in self._untaken]
        for case in probes.reaching(frozenset().union(*sources)) if sources else ():
            yield case
            if not (self._untaken or self._outputs_to_reach()):
                return

    def unexercised(self) -> dict[str, str]:
        """By the name of an output or an If node: what was not exercised."""
        if self._real_has_numbers == {False}:
            raise TrtflowError(
                "the model itself gives only NaN on these samples, so they check nothing."
                " Give others:  data=FILE"
            )
        idle = self._idle_outputs()
        tallies = [self._tallies[name] for name in idle]
        if only_nan := [f'"{t.name}"' for t in tallies if t.has_nan and not t.has_numbers]:
            raise TrtflowError(
                f"the model itself gives only NaN or infinity for {listed(only_nan)} on these"
                " samples, so they check nothing. Give others:  data=FILE"
            )
        found = {
            t.name: f'output "{t.name}" ' + ("hardly varied" if t.has_numbers else "had no values")
            for t in tallies
        }
        for name, side in sorted(self._untaken):
            which = "either branch" if name in found else f"the {side} branch"
            found[name] = f'no sample took {which} of "{name}"'
        return found
