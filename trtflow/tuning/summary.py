"""What a search says of its trials and its winner: in the terminal, the result and the report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trtflow.artifacts import Context, Description, Model, Validation, spell_shapes
from trtflow.measure.budget import paired, split_tolerance
from trtflow.records.result import Result
from trtflow.report import files as report_files
from trtflow.report.accuracy import in_brief
from trtflow.report.ranking import Search, rank_by_score, slower
from trtflow.report.summary import KEPT_HIGHER
from trtflow.sources import lookup
from trtflow.system.errors import TrtflowError
from trtflow.tuning.trials import Objective, Trial, Trials

WINNER = "winner.yaml"


@dataclass(frozen=True)
class Winner:
    trial: Trial
    held_out: Validation
    kept: Mapping[str, float]
    """The nodes that the search kept higher, with the error that each caused alone."""

    @property
    def verdict(self) -> str:
        return f"{in_brief(self.held_out)} on the held-out samples"

    @property
    def facts(self) -> dict[str, str]:
        return {"winner": f"{self.trial.candidate.name}; {self.verdict}"} | {
            KEPT_HIGHER + node: f"alone it gave an error of {error:.2g}"
            for node, error in sorted(self.kept.items(), key=lambda item: -item[1])
        }


def _why_not(trial: Trial) -> str:
    if trial.excess or trial.result.error:
        failure = " ".join(str(trial.result.error or "").split()[:40])
        return "; ".join(filter(None, [trial.excess, failure]))
    unverified = trial.result.warnings if trial.result.status == "unverified" else ()
    found = f"{in_brief(trial.result.validation)} in the search" if trial.result.validation else ""
    return "; ".join([found, *(each for each in unverified if each.startswith("unverified"))])


def no_winner(trials: Trials) -> TrtflowError:
    def distance(trial: Trial) -> tuple[float, ...]:
        """Those that are only over a limit come first, the smallest ahead."""
        engine, is_right = trial.result.engine, trial.result.status == "verified"
        return (0, engine.bytes) if engine and is_right else (1, *trial.distance)

    closest = sorted(trials.done.values(), key=distance)[:3]
    late = " The time ran out: raise tune.seconds." if trials.out_of_time else ""
    head = f"no engine meets the budget.{late} The closest:"
    lines = [f"{each.candidate.name}: {_why_not(each)}  ({each.result.folder})" for each in closest]
    if not any(trial.result.validation or trial.excess for trial in closest):
        first = closest[0]  # its whole error, which ends with the remedy
        lines[0] = f"{first.candidate.name} ({first.result.folder}): {first.result.error}"
        return TrtflowError("\n  ".join(["every trial failed:", *lines]))
    remedy = f"Loosen {_bound_missed(closest[0])}, or allow other tune.precisions."
    return TrtflowError("\n  ".join([head, *lines, remedy]))


def _bound_missed(trial: Trial) -> str:
    if not (validation := trial.result.validation) or trial.excess:
        return "the limit or validate.tolerance"
    if not all(each.holds for each in validation.scores):
        return "validate.max_drop"
    return "the metric's bound or validate.tolerance" if validation.metric else "validate.tolerance"


def _verdict(trial: Trial) -> str:
    if trial.passed:
        return "passes"
    return trial.excess or ("misses" if trial.result.validation else "was not checked")


def _lead(winner: Winner, trials: Trials) -> str:
    own = winner.trial
    others = [t for t in trials.done.values() if t.passed and t.candidate != own.candidate]
    if not (other := min(others, key=lambda trial: trial.score, default=None)):
        return "no other trial passed"
    assert other.timing and own.timing
    name = other.candidate.name
    if slower(other.timing, own.timing):
        return f"{other.score / own.score:.2f} times as fast as the next best: {name}"
    if slower(own.timing, other.timing):
        return f"slower than the next best ({name}), which the held-out samples did not verify"
    return f"tied with the next best ({name}), and a tie goes to the more accurate"


def question(model: Model, budget: Mapping[str, Any], objective: Objective) -> dict[str, str]:
    """`budget` holds the settings that the trials are validated with."""
    bounds = [
        f"{budget['metric']} of {budget[key]:.15g} at {end}"
        for key, end in (("metric_min", "least"), ("metric_max", "most"))
        if budget.get(key) is not None
    ]
    drops = paired(budget.get("score", ()), budget.get("max_drop", ()))
    bounds += [
        f"a drop in {n} of {most:.15g} at most" for n, most in drops.items() if most is not None
    ]
    common, own = split_tolerance(budget.get("tolerance"))
    if common is not None and not budget.get("metric_decides"):
        bounds.insert(0, f"an error of {common:.15g} at most")
    bounds += [f"an error of {most:.15g} at most in {name}" for name, most in own.items()]
    limits = {"memory": objective.max_memory, "size": objective.max_size}
    bounds += [f"{most:,} bytes of {name} at most" for name, most in limits.items() if most]
    measure = "time a sample" if objective.kind == "throughput" else "geometric mean of the time"
    shapes = "; ".join(spell_shapes(target.shapes) for target in objective.targets)
    return {
        "Model": model.uri,
        "Budget": ", ".join(bounds) or "that of the pipeline's own stage",
        "Objective": f"{objective.kind}: the {measure} at {shapes}",
    }


def write_report(trials: Trials, winner: Winner | None, asked: Mapping[str, str]) -> None:
    """When the whole run has ended: the stages that build the winner can still fail."""
    if failure := Result.read(trials.folder).error:
        winner = None
    results = lookup.results_in(trials.folder)
    named = {trial.candidate.name: trial for trial in trials.done.values()}
    scores = {name: trial.timing for name, trial in named.items() if trial.timing}
    best = winner.trial.candidate.name if winner else None
    rows = [
        replace(row, best=row.name == best, verdict=_verdict(named[row.name]))
        for row in rank_by_score({name: results[name] for name in named}, scores)
    ]
    search = Search(asked, failure=failure)
    if winner:
        lead = _lead(winner, trials)
        search = Search(asked, winner.facts | {"lead": lead}, (lead, winner.verdict))
    report_files.write(trials.folder, rows, "Tuning", search=search)


def describe(winner: Winner, trials: Trials, objective: str, context: Context) -> Description:
    facts, unit = {}, "ms a sample" if objective == "throughput" else "ms"
    for trial in sorted(trials.done.values(), key=lambda trial: trial.score):
        if validation := trial.result.validation:
            text = f"{trial.score:.4g} {unit}, {in_brief(validation)}: {_verdict(trial)}"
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
    return Description(facts | winner.facts | {"lead": _lead(winner, trials)} | where)
