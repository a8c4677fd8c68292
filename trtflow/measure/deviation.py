"""How far a rewritten graph's answers are from those of the graph that it came from, on the CPU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trtflow.graph.session import Session
from trtflow.measure.errors import Tally
from trtflow.samples.records import Arrays


def deviation(original: Path, rewritten: Path, calls: Sequence[Arrays]) -> float:
    """The worst output's error, as validation measures it."""

    def answers(path: Path) -> list[Arrays]:
        return list(map(Session(path, optimize=False), calls))

    with ThreadPoolExecutor(2) as pool:
        rights, found = pool.map(answers, (original, rewritten))
    tallies = [Tally(name) for name in rights[0]]
    for right, got in zip(rights, found, strict=True):
        for tally in tallies:
            tally.add(got[tally.name], right[tally.name], None, ("a sample",))
    return max(tally.result(by_variation=False).error for tally in tallies)
