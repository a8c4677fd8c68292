"""How far a rewritten graph's answers are from those of the graph that it came from, on the CPU."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trtflow.graph.session import Session
from trtflow.measure.errors import Tally
from trtflow.samples.data import Arrays
from trtflow.system.errors import CannotRun


def deviation(original: Path, rewritten: Path, calls: Sequence[Arrays]) -> float:
    """The worst output's error, as validation measures it; infinite if one of them can't run."""

    def answers(path: Path) -> list[Arrays]:
        return list(map(Session(path, optimize=False), calls))

    try:
        with ThreadPoolExecutor(2) as pool:
            rights, found = pool.map(answers, (original, rewritten))
    except CannotRun:
        return math.inf
    tallies = [Tally(name) for name in rights[0]]
    for right, got in zip(rights, found, strict=True):
        for tally in tallies:
            tally.add(got[tally.name], right[tally.name], None, ("a sample",))
    return max(tally.result(by_variation=False).error for tally in tallies)
