"""What a search starts from, and what it leaves: the winner and its YAML."""

from trtflow.artifacts import Context, Model, Recipe, Settings
from trtflow.entry.pipelines import Tree, merge, to_yaml
from trtflow.flow import files
from trtflow.flow.errors import TrtflowError, listed
from trtflow.flow.runner import Revision
from trtflow.flow.stage import RESERVED, typed_settings
from trtflow.flow.typed import locate
from trtflow.tuning import finals
from trtflow.tuning.search import Search
from trtflow.tuning.telling import WINNER, Winner, accuracy, no_winner
from trtflow.tuning.trials import Objective, Trials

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
    convert = stages["convert"]
    typed = typed_settings("convert", locate(convert["_target_"]), convert)  # a pin may be bare
    stages["convert"] = convert | {key: list(typed[key]) for key in ("fp16", "fp32")}
    validate = stages["validate"]
    if validate["tolerance"] is None:
        bounded = validate["metric_min"] is not None or validate["metric_max"] is not None
        stages["validate"] = validate | {"tolerance": TOLERANCE}
        if bounded and validate.get("metric_decides") is None:
            stages["validate"]["metric_decides"] = True
    return config | {"pipeline": "default", "config": None, "register": None, "stages": stages}


def choose(
    search: Search,
    trials: Trials,
    objective: Objective,
    model: Model,
    settings: Settings,
    context: Context,
) -> Winner:
    """The best trial that also holds on the samples that the search never saw."""
    context.progress("timing the finalists in turns")
    for trial in (
        finals.order(search.passed, objective, model, settings, context) if search.passed else ()
    ):
        candidate = trial.candidate
        checked = trials.on_holdout(candidate, trial.result.folder)
        held_out = checked.validation if checked else None
        if checked and checked.status == "verified" and held_out:
            kept = (
                search.repairs[candidate.precision].alone(candidate.kept) if candidate.kept else {}
            )
            return Winner(trial, held_out, kept)
        if checked and checked.status == "unverified":
            context.warn(f"{candidate.name}, on the held-out samples: {' '.join(checked.warnings)}")
            continue
        found = f" ({accuracy(held_out)})" if held_out else ""
        context.warn(
            f"{candidate.name} met the budget in the search, but not on the held-out samples"
            f"{found}. With more `data`, the search sees more of the hard ones."
        )
    raise no_winner(trials)


def revision(config: Tree) -> Revision:
    stages = config["stages"]
    return Revision(
        {name: {k: v for k, v in stages[name].items() if k not in RESERVED} for name in _TUNED}
    )


def recipe(config: Tree, model: Model, context: Context) -> Recipe:
    """The file checks on every sample; the record says which ones this run built and checked on."""
    own = {key: config[key] for key in _RECIPE if config.get(key) is not None}
    if model.uri.startswith("hf://"):
        own["model"] = model.uri  # with its commit
    own = merge(own, {"stages": config["stages"]})
    files.write_text(context.folder / WINNER, to_yaml(own))
    return Recipe(own | {"data_part": "holdout"})
