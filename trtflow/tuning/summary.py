"""What a search says of its trials and its winner: in the terminal, the result and the report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from trtflow.artifacts import Context, Description, Validation
from trtflow.records.result import Result
from trtflow.report import files as report_files
from trtflow.report.ranking import rank
from trtflow.report.summary import KEPT_HIGHER
from trtflow.sources import lookup
from trtflow.system.errors import TrtflowError
from trtflow.tuning.trials import Trial, Trials

WINNER = "winner.yaml"


@dataclass(frozen=True)
class Winner:
    trial: Trial
    held_out: Validation
    kept: Mapping[str, float]
    """The nodes that the search kept higher, with the error that each caused alone."""

    @property
    def facts(self) -> dict[str, str]:
        name = self.trial.candidate.name
        return {"winner": f"{name}; {accuracy(self.held_out)} on the held-out samples"} | {
            KEPT_HIGHER + node: f"alone it gave an error of {error:.2g}"
            for node, error in sorted(self.kept.items(), key=lambda item: -item[1])
        }


def accuracy(validation: Validation) -> str:
    value = validation.metric_value
    metric = "" if value is None else f", {validation.metric} {value:.6g}"
    return f"error {validation.error:.3g}{metric}"


def _why_not(trial: Trial) -> str:
    if trial.excess or trial.result.error:
        failure = " ".join(str(trial.result.error or "").split()[:40])
        return "; ".join(filter(None, [trial.excess, failure]))
    unverified = trial.result.warnings if trial.result.status == "unverified" else ()
    found = f"{accuracy(trial.result.validation)} in the search" if trial.result.validation else ""
    return "; ".join([found, *(each for each in unverified if each.startswith("unverified"))])


def no_winner(trials: Trials) -> TrtflowError:
    def distance(trial: Trial) -> tuple[bool, float]:
        """Those that are only over a limit come first, the smallest ahead."""
        engine, is_right = trial.result.engine, trial.result.status == "verified"
        return not is_right, engine.bytes if engine and is_right else trial.error

    closest = sorted(trials.done.values(), key=distance)[:3]
    late = " The time ran out: raise tune.seconds." if trials.out_of_time else ""
    head = f"no engine meets the budget.{late} The closest:"
    if not any(trial.result.validation for trial in closest):
        head = "every trial failed:"
    lines = (f"{each.candidate.name}: {_why_not(each)}  ({each.result.folder})" for each in closest)
    remedy = "Raise the limit or validate.tolerance, or allow other tune.precisions."
    return TrtflowError("\n  ".join([head, *lines, remedy]))


def write_report(trials: Trials, winner: Winner | None, objective: str) -> None:
    """When the whole run has ended: the stages that build the winner can still fail."""
    if failure := Result.read(trials.folder).error:
        winner = None
    results = lookup.results_in(trials.folder)
    timed = {trial.candidate.name: results[trial.candidate.name] for trial in trials.done.values()}
    best = winner.trial.candidate.name if winner else None
    rows = [replace(row, best=row.name == best) for row in rank(timed, objective)]
    note = "Times are at the opt shapes; the winner is chosen over all the shapes that matter."
    report_files.write(
        trials.folder, rows, "tune", [note], winner.facts if winner else None, failure
    )


def describe(winner: Winner, trials: Trials, objective: str, context: Context) -> Description:
    facts, unit = {}, "ms a sample" if objective == "throughput" else "ms"
    for trial in sorted(trials.done.values(), key=lambda trial: trial.score):
        if validation := trial.result.validation:
            verdict = "passes" if trial.passed else trial.excess or "misses"
            text = f"{trial.score:.4g} {unit}, {accuracy(validation)}: {verdict}"
        else:
            text = f"failed in {_why_not(trial)}"
        facts[f"trial: {trial.candidate.name}"] = text
    context.log_metric("tune.trials", len(trials.done))
    context.log_metric("tune.score_ms", winner.trial.score)
    context.log_metric("tune.holdout_error", winner.held_out.error)
    where = {
        "report": str(context.folder / report_files.REPORT),
        "to build it directly": f"config={context.folder / WINNER}",
    }
    return Description(facts | winner.facts | where)
