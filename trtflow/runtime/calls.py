"""A checked call, and the choice of those that run as one batch."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from trtflow.artifacts import Length
from trtflow.runtime.gpu_arrays import GpuArray
from trtflow.runtime.padding import Fit, Outputs, Shapes, Size, crop

_FREE_TOKENS = 2048  # so few take the GPU hardly longer than one sentence does


@dataclass(slots=True, eq=False)
class Call:
    arrays: list[Any]
    shapes: Shapes
    profile: int | None
    stream: Any
    on_gpu: GpuArray | None
    fit: Fit | None
    """None if it runs exactly as it was given."""
    merges: bool

    @property
    def padded_shapes(self) -> Shapes:
        """Those that it runs at, if it runs alone."""
        return self.fit.size.shapes if self.fit else self.shapes


class Started(Protocol):
    """A batch that is under way. One of the two methods ends it."""

    def finish(self) -> list[Outputs]: ...

    def abandon(self) -> None: ...


class Ended(NamedTuple):
    """A batch that ran to its end as it was started."""

    outputs: list[Outputs]

    def finish(self) -> list[Outputs]:
        return self.outputs

    def abandon(self) -> None:
        pass


Start = Callable[[Sequence[Call], bool], Started]
"""Begins a batch. The flag lets it read the calls' arrays until it has finished."""


def company(first: Call, others: Iterable[Call]) -> list[Call]:
    """`first`, and those of the others that run with it: in their order, while there is room."""
    fit, chosen = first.fit, [first]
    if not (first.merges and fit):
        return chosen
    family, rows, tokens = fit.family, fit.rows, fit.size.tokens
    needed = rows * tokens
    for call in others:
        if rows == family.most_rows:
            break
        if not (call.merges and (its := call.fit) and its.family is family):
            continue
        more, longest, own = (
            rows + its.rows,
            max(tokens, its.size.tokens),
            its.rows * its.size.tokens,
        )
        # One long sentence would make all the short ones cost as much.
        is_wasteful = more * longest > 2 * (needed + own) + _FREE_TOKENS
        if not is_wasteful and family.holding(more, longest):
            chosen.append(call)
            rows, tokens, needed = more, longest, needed + own
    return chosen


def in_batches(calls: Sequence[Call]) -> Iterable[list[Call]]:
    """All of them, with sentences of like length together."""
    waiting = sorted(calls, key=lambda call: call.fit.tokens if call.fit else 0)
    while waiting:
        batch = company(waiting[0], itertools.islice(waiting, 1, None))
        yield batch
        if batch[-1] is waiting[len(batch) - 1]:
            del waiting[: len(batch)]
        else:
            waiting = [call for call in waiting if call not in batch]


def fits_of(calls: Sequence[Call]) -> list[Fit]:
    return [call.fit for call in calls if call.fit]


def sizes_for(calls: Sequence[Call]) -> list[Size]:
    """The smallest that holds them, and the next, which can stand in while that one is in use."""
    fits = fits_of(calls)
    rows, tokens = sum(fit.rows for fit in fits), max(fit.size.tokens for fit in fits)
    return fits[0].family.holding(rows, tokens)[:2]


def split(outputs: Outputs, calls: Sequence[Call], length: Length | None) -> list[Outputs]:
    parts, start = [], 0
    for fit in fits_of(calls):
        parts.append(crop(outputs, length, start, fit.rows, fit.tokens))
        start += fit.rows
    return parts


def outcomes(
    start: Start, calls: Sequence[Call], started: Started | None = None
) -> Sequence[Outputs | Exception]:
    """If a merged batch fails, each call runs alone, so that only the one at fault fails."""
    try:
        return (started or start(calls, True)).finish()
    except Exception as error:
        if len(calls) == 1:
            return [error]
    return [outcomes(start, [call])[0] for call in calls]
