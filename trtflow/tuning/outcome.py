"""What a search leaves: the winner and its YAML."""

from trtflow.artifacts import Context, Model, Recipe
from trtflow.config.settings import Machine, Sampling
from trtflow.entry.yaml_files import Tree, merge, to_yaml
from trtflow.records.result import DERIVED
from trtflow.report.accuracy import in_brief
from trtflow.sources.pytorch.source import IN_MEMORY
from trtflow.system import files
from trtflow.tuning import retiming
from trtflow.tuning.search import Search
from trtflow.tuning.summary import WINNER, Winner
from trtflow.tuning.trials import Objective, Trials

_RECIPE = (
    "model",
    "data",
    "preprocess",
    "pytorch",
    "profiles",
    "precision",
    "backend",
    "tensorrt",
    "seed",
    "partition",
    "encryption",
)


def choose(
    search: Search,
    trials: Trials,
    objective: Objective,
    model: Model,
    sampling: Sampling,
    machine: Machine,
    context: Context,
) -> Winner | None:
    """The best trial that also holds on the samples that the search never saw."""
    context.progress("timing the finalists in turns")
    ordered = retiming.order(search.passed, objective, model, sampling, machine, context)
    trials.done |= {trial.candidate: trial for trial in ordered}  # with the times that decide
    for trial in ordered:
        candidate = trial.candidate
        checked = trials.on_holdout(candidate, trial.result.folder)
        held_out = checked.validation if checked else None
        if checked and checked.status == "verified" and held_out:
            kept = search.alone(candidate) if candidate.kept else {}
            return Winner(trial, held_out, kept)
        if checked and checked.status == "unverified":
            context.warn(f"{candidate.name}, on the held-out samples: {' '.join(checked.warnings)}")
            continue
        found = f" ({in_brief(held_out)})" if held_out else ""
        context.warn(
            f"{candidate.name} met the budget in the search, but not on the held-out samples"
            f"{found}. With more `data`, the search sees more of the hard ones."
        )
    return None


def recipe(config: Tree, model: Model, context: Context) -> Recipe:
    """The file checks on every sample; the record says which ones this run built and checked on."""
    own = {key: config[key] for key in _RECIPE if config.get(key) is not None}
    if model.uri.startswith("hf://"):
        own["model"] = model.uri  # with its commit
    elif model.uri.startswith(IN_MEMORY):
        own["model"] = str(context.folder / DERIVED)
    own = merge(own, {"stages": config["stages"]})
    files.write_text(context.folder / WINNER, to_yaml(own))
    return Recipe(own | {"data_part": "holdout"})
