"""How far two engines of one model are from each other."""

from trtflow.artifacts import Context, Engine, Model, Settings
from trtflow.measure.cases import cases_for
from trtflow.measure.errors import Tally
from trtflow.measure.runners import feed, open_engine
from trtflow.measure.validation import add_outputs


def disagreement(
    old: Engine, new: Engine, model: Model, settings: Settings, context: Context
) -> float:
    cases = cases_for(model, new.manifest.inputs, new.profiles, settings, context)
    tallies = [Tally(tensor.name) for tensor in model.outputs]
    with open_engine(old, settings) as first, open_engine(new, settings) as second:
        for case in cases:
            inputs = feed(second, case)
            add_outputs(tallies, cases, case, second(inputs), first(inputs))
    return max(tally.result(by_variation=False).error for tally in tallies)
