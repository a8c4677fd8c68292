"""How far a rewritten graph's answers are from those of the graph that it came from, on the CPU."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trtflow.graph.session import Session
from trtflow.measure.errors import Tally
from trtflow.samples.data import Arrays
from trtflow.system.errors import CannotRun


def deviation(original: Path, rewritten: Path, inputs: Arrays) -> float:
    """The worst output's error, as validation measures it; infinite if one of them can't run."""
    try:
        with ThreadPoolExecutor(2) as pool:
            right, got = pool.map(
                lambda path: Session(path, optimize=False)(inputs), (original, rewritten)
            )
    except CannotRun:
        return math.inf
    errors = []
    for name in right:
        tally = Tally(name)
        tally.add(got[name], right[name], None, ("the sample",))
        errors.append(tally.result(by_variation=False).error)
    return max(errors)
