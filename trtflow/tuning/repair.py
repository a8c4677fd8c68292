"""Finding the few nodes whose rounding makes a candidate miss its budget."""

import itertools
import time
from collections.abc import Collection
from dataclasses import replace

from trtflow.artifacts import Context, Model, Network, Profiles, Settings
from trtflow.graph import tables
from trtflow.graph.sensitivity import Switchboard, blame
from trtflow.measure.cases import Case, cases_for
from trtflow.measure.errors import Tally
from trtflow.measure.validation import add_outputs
from trtflow.tuning.space import Candidate
from trtflow.tuning.trials import Trial

_MOST_MEASUREMENTS, _SECONDS, _ROWS = 300, 12.0, 4


class Repair:
    """`blamed` holds the error that each low node causes by itself, largest first."""

    def __init__(
        self,
        trial: Trial,
        model: Model,
        network: Network,
        profiles: Profiles,
        settings: Settings,
        context: Context,
    ) -> None:
        conversion, self._trial = trial.result.conversion, trial
        assert conversion is not None
        table = trial.result.folder / tables.FILE
        self._board = Switchboard(
            network.path,
            context.cache.new_folder(),
            trial.candidate.precision,
            {each.node for each in conversion.kept},
            conversion.quantized,
            tables.read(table) if table.exists() else {},
        )
        self._cases = cases_for(
            model, network.inputs, profiles, replace(settings, data_part="search"), context
        )
        self._samples = [self._few_rows(case) for case in itertools.islice(self._cases, 2)]
        self._right = [self._board(case.inputs, ()) for case in self._samples]
        started = time.perf_counter()
        self._whole = self._error(set(self._board.nodes))
        affordable = int(_SECONDS / (time.perf_counter() - started))
        self.blamed = blame(
            self._board.nodes, self._error, min(max(affordable, 24), _MOST_MEASUREMENTS)
        )

    def _few_rows(self, case: Case) -> Case:
        dynamic = [
            t
            for t in self._cases.inputs
            if t.name in self._cases.axes and t.shape[self._cases.axes[t.name]] < 0
        ]
        if not dynamic or len(case.rows) <= _ROWS:
            return case
        cut = {
            t.name: case.inputs[t.name].take(range(_ROWS), self._cases.axes[t.name])
            for t in dynamic
        }
        return replace(case, inputs=case.inputs | cut, rows=case.rows[:_ROWS])

    def _error(self, low: Collection[str]) -> float:
        tallies = [Tally(tensor.name) for tensor in self._cases.model.outputs]
        for case, right in zip(self._samples, self._right, strict=True):
            add_outputs(tallies, self._cases, case, self._board(case.inputs, low), right)
        return max(tally.result().error for tally in tallies)

    def candidate(self, margin: float) -> Candidate | None:
        """The shortest run of the worst nodes that leaves `margin` times the error allowed."""
        validation, order = self._trial.result.validation, list(self.blamed)
        assert validation is not None
        # A missed metric says nothing of how far the error must fall, so the margin alone does.
        allowed = self._whole * 0.8
        if validation.error > validation.tolerance:
            # The engine's error is not the CPU's: take whichever reading asks for fewer nodes.
            scaled = self._whole * min(validation.tolerance / validation.error, 0.8)
            allowed = max(scaled, min(validation.tolerance, self._whole))
        allowed *= margin
        low, high = 1, len(order)
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (low, middle) if self._error(set(order[middle:])) <= allowed else (middle + 1, high)
            )
        if low >= len(order):
            return None
        return replace(self._trial.candidate, kept=(*self._trial.candidate.kept, *order[:low]))
