"""How far two engines of one model are from each other."""

from trtflow.artifacts import Engine
from trtflow.config.settings import Machine
from trtflow.measure.errors import Tally
from trtflow.measure.runners import feed, open_engine
from trtflow.measure.validation import add_outputs
from trtflow.samples.cases import Cases


def disagreement(old: Engine, new: Engine, cases: Cases, machine: Machine) -> float:
    tallies = [Tally(tensor.name) for tensor in cases.model.outputs]
    with open_engine(old, machine) as first, open_engine(new, machine) as second:
        for case in cases:
            inputs = feed(second, case)
            add_outputs(tallies, cases, case, second(inputs), first(inputs))
    return max(tally.result(by_variation=False).error for tally in tallies)
