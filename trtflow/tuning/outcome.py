"""What a search starts from, and what it leaves: the winner, its YAML and the report."""

from trtflow import lookup
from trtflow.artifacts import Context, Description, Model, Recipe, Settings
from trtflow.entry.pipelines import Tree, merge, to_yaml
from trtflow.flow import files
from trtflow.flow.errors import TrtflowError, listed
from trtflow.flow.runner import Revision
from trtflow.flow.stage import RESERVED
from trtflow.report import files as report_files
from trtflow.report.ranking import rank
from trtflow.tuning import finals
from trtflow.tuning.search import Search
from trtflow.tuning.trials import Objective, Trial, Trials

WINNER = "winner.yaml"
TOLERANCE = 0.01
_TUNED = ("convert", "build", "validate", "benchmark")
_RECIPE = (
    "model",
    "data",
    "profiles",
    "precision",
    "backend",
    "tensorrt",
    "seed",
    "partition",
    "encryption",
)


def base_config(config: Tree, own_target: str) -> Tree:
    """The tuning run's config as the default pipeline's, with one budget for every precision."""
    stages = {
        name: s for name, s in config["stages"].items() if not (s and s["_target_"] == own_target)
    }
    if missing := [name for name in _TUNED if not stages.get(name)]:
        raise TrtflowError(f"tuning needs the stages {listed(missing)}.")
    validate = stages["validate"]
    if validate["tolerance"] is None:
        bounded = validate["metric_min"] is not None or validate["metric_max"] is not None
        stages["validate"] = validate | {"tolerance": 1.0 if bounded else TOLERANCE}
    return config | {"pipeline": "default", "config": None, "register": None, "stages": stages}


def choose(
    search: Search,
    trials: Trials,
    objective: Objective,
    model: Model,
    settings: Settings,
    context: Context,
) -> tuple[Trial, float]:
    """The best trial that also holds on the samples that the search never saw, and its error there."""
    context.progress("timing the finalists in turns")
    for trial in (
        finals.order(search.passed, objective, model, settings, context) if search.passed else ()
    ):
        checked = trials.on_holdout(trial.candidate, trial.result.folder)
        if checked and checked.status == "verified" and checked.validation:
            return trial, checked.validation.error
        found = f" (error {checked.validation.error:.3g})" if checked and checked.validation else ""
        context.warn(
            f"{trial.candidate.name} met the budget in the search, but not on the held-out samples"
            f"{found}. With more `data`, the search sees more of the hard ones."
        )
    closest = sorted(trials.done.values(), key=lambda trial: trial.error)[:3]
    lines = [
        f"{trial.candidate.name}: {trial.excess or _first_lines(trial)}  ({trial.result.folder})"
        for trial in closest
    ]
    late = " The time ran out: raise tune.seconds." if trials.out_of_time else ""
    raise TrtflowError("\n  ".join([f"no engine meets the budget.{late} The closest:", *lines]))


def _first_lines(trial: Trial) -> str:
    error = trial.result.error
    return " ".join(str(error).split()[:40]) if error else f"error {trial.error:.3g} in the search"


def revision(config: Tree) -> Revision:
    stages = config["stages"]
    return Revision(
        {name: {k: v for k, v in stages[name].items() if k not in RESERVED} for name in _TUNED}
    )


def recipe(config: Tree, context: Context) -> Recipe:
    own = {key: config[key] for key in _RECIPE if config.get(key) is not None}
    own = merge(own, {"data_part": "holdout", "stages": config["stages"]})
    files.write_text(context.folder / WINNER, to_yaml(own))
    return Recipe(own)


def report(trials: Trials, settings: Settings) -> None:
    results = lookup.results_in(trials.folder)
    timed = {trial.candidate.name: results[trial.candidate.name] for trial in trials.done.values()}
    note = "Times are at the opt shapes; the winner is chosen over all the shapes that matter."
    report_files.write(trials.folder, rank(timed, settings.objective), "tune", [note])


def describe(
    winner: Trial, held_out: float, search: Search, trials: Trials, context: Context
) -> Description:
    facts = {}
    for trial in sorted(trials.done.values(), key=lambda trial: trial.score):
        verdict = (
            "passes"
            if trial.passed
            else trial.excess or ("misses" if trial.missed_budget else "failed")
        )
        figures = (
            f"{trial.score:.4g} ms, error {trial.error:.2g}: " if trial.result.benchmark else ""
        )
        facts[f"trial: {trial.candidate.name}"] = figures + verdict
    facts["winner"] = f"{winner.candidate.name}; error {held_out:.2g} on the held-out samples"
    if kept := winner.candidate.kept:
        errors = search.repairs[winner.candidate.precision].alone(kept)
        for node in sorted(kept, key=lambda node: -errors[node]):
            facts[f"kept higher: {node}"] = f"alone it gave an error of {errors[node]:.2g}"
    context.log_metric("tune.trials", len(trials.done))
    context.log_metric("tune.score_ms", winner.score)
    context.log_metric("tune.holdout_error", held_out)
    facts["report"] = str(context.folder / report_files.REPORT)
    return Description(facts | {"to build it directly": f"config={context.folder / WINNER}"})
