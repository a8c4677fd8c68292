"""What a failed validation keeps, and what it says of the cause."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from trtflow.artifacts import Context, Network, Validation
from trtflow.graph.cached import facts_of, standalone
from trtflow.measure.budget import failed_outputs, worst_output
from trtflow.records.result import EVIDENCE_GRAPH, EVIDENCE_SAMPLE
from trtflow.samples.cases import Case, Cases
from trtflow.samples.records import save_arrays
from trtflow.system import files

_QUICK_BYTES = 2**30  # a larger model takes more than a few seconds to trace


@dataclass(frozen=True)
class Evidence:
    network: Network
    context: Context
    may_keep: bool
    """Not beside an encrypted engine."""
    always: bool
    """Whether to keep it when the engine passes, too."""

    def keep(self, cases: Cases, case: Case, sample: str) -> None:
        """The sample of that name comes first in the call."""
        if not self.may_keep:
            return
        source, target = self.network.path, self.context.folder / EVIDENCE_GRAPH
        # The user may write to their own files later.
        if is_ours := source.is_relative_to(self.context.cache.scratch):
            source = standalone(source, self.context)
        weights = {name: source.parent / name for name in facts_of(source, self.context).weights}
        for name, path in ({target.name: source} | weights).items():
            (target.parent / name).unlink(missing_ok=True)
            (files.link if is_ours else files.copy)(path, target.parent / name)
        # The whole call, since a library's fault may show only at its shapes.
        whole = cases.few_rows(case, sample, len(case.rows))
        save_arrays(self.context.folder / EVIDENCE_SAMPLE, whole.inputs)

    def causes(
        self, cases: Cases, case: Case, validation: Validation, *, engine_ran: bool, tf32: bool
    ) -> list[str]:
        """Lines for the error. The failure stands without them, so they raise nothing."""
        from trtflow.measure import tracing

        worst = worst_output(validation)
        command = shlex.join(["pipeline=explain", f"run={self.context.folder}"])
        advice = f"For an override that passes, or the node at fault:  {command}"
        more = [advice] if self.may_keep else []
        inputs = cases.few_rows(case, worst.worst_sample).inputs
        if tracing.is_noisy(cases.model.path, inputs, self.context):
            return []
        if _bytes_of(cases.model.path, self.context) > _QUICK_BYTES:
            return more
        self.context.progress("finding the cause")
        try:
            trace = tracing.trace(
                cases.model.path,
                self.network.path,
                inputs,
                self.network.conversion,
                self.context,
                worst if tf32 else None,
                failed_outputs(validation),
            )
        except Exception:  # such as a graph that can't take the taps
            return more
        if engine_ran and not trace.explains(worst):
            own = trace.error_of(worst.name).relative_l2
            return [
                f"On a CPU, the graph that was built has an error of only {own:.2g} there, so the"
                " cause is in the library's kernels.",
                *more,
            ]
        lines = [f"  {tracing.in_words(node)}" for node in trace.suspects]
        return [*(["Where the error comes in:"] if lines else []), *lines, *more]


def _bytes_of(graph: Path, context: Context) -> int:
    return graph.stat().st_size + sum(facts_of(graph, context).weights.values())
