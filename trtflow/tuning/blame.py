"""Sharing out an error among nodes, from a limited number of measurements."""

import heapq
import math
from collections.abc import Callable, Sequence

Group = tuple[str, ...]


def blame(
    nodes: Sequence[str],
    errors: Callable[[Sequence[Group]], Sequence[float]],
    measurements: int,
    at_once: int = 2,
) -> dict[str, float]:
    """Each node's error when it alone is low. `errors` measures several groups of nodes at once.

    Roundings are independent, so squared errors add up. If not every node can be measured, the
    worst groups are halved again and again; the nodes of one that is never split share its error.
    """
    if len(nodes) <= measurements:
        return dict(zip(nodes, errors([(node,) for node in nodes]), strict=True))
    heap: list[tuple[float, Group]] = [(0.0, tuple(nodes))]
    single: list[tuple[float, Group]] = []
    while heap and measurements > 1:
        worst = [heapq.heappop(heap)[1] for _ in range(min(len(heap), max(at_once // 2, 1)))]
        halves = [half for g in worst for half in (g[: len(g) // 2], g[len(g) // 2 :])]
        measurements -= len(halves)
        for error, half in zip(errors(halves), halves, strict=True):
            heapq.heappush(heap if len(half) > 1 else single, (-error, half))
    return {
        node: -negative / math.sqrt(len(group))
        for negative, group in single + heap
        for node in group
    }
