"""`engine.map`: reading ahead to merge small batches, with several under way at once."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from trtflow.runtime.calls import Call, Start, Started, fits_of, in_batches, outcomes
from trtflow.runtime.padding import Outputs

# Reading ahead ends at whichever of these comes first, so that a slow source is not held back.
_MOST_SECONDS, _MOST_ROWS, _MOST_BYTES = 0.02, 1024, 2**27


class Mapper:
    def __init__(
        self,
        start: Start,
        keep: Callable[[Call], None],
        in_flight: int,
        sorts: bool,
    ) -> None:
        """`keep` gives a call its own copy of its arrays. With `sorts`, lengths differ."""
        self._start, self._keep, self._in_flight, self._sorts = start, keep, in_flight, sorts
        self._order: deque[Call] = deque()
        self._read: list[Call] = []
        self._flying: deque[tuple[Sequence[Call], Started]] = deque()
        self._ended: dict[Call, Outputs | Exception] = {}
        self._has_begun = False
        self._rows_ahead = 0  # known once a batch has shown how large its outputs are

    def run(self, calls: Iterable[Call]) -> Iterator[Outputs]:
        source, failure = iter(calls), None
        try:
            while True:
                try:
                    self._read_ahead(source)
                except StopIteration:
                    break
                except Exception as error:  # the batches before a bad one are not lost
                    failure = error
                    break
                yield from self._in_order()
            self._launch_read()
            self._land(0)
            yield from self._in_order()
            if failure:
                raise failure
        finally:
            for _, started in self._flying:
                started.abandon()

    def _read_ahead(self, source: Iterator[Call]) -> None:
        # The first batch goes at once: nothing shows yet that the source is quick.
        deadline, rows = time.perf_counter() + _MOST_SECONDS if self._has_begun else 0, 0
        self._has_begun = True
        while True:
            self._order.append(call := next(source))
            if not (call.merges and (fit := call.fit) and 2 * fit.rows <= fit.family.most_rows):
                self._launch_read()
                self._launch([call], borrow=False)  # so the source may refill its buffer
                return
            self._keep(call)
            self._read.append(call)
            rows += fit.rows
            if (
                rows >= max(self._rows_ahead, fit.family.most_rows)
                or time.perf_counter() > deadline
            ):
                self._launch_read()
                return

    def _launch_read(self) -> None:
        read, self._read = self._read, []
        for batch in in_batches(read):
            self._launch(batch, borrow=True)

    def _launch(self, calls: Sequence[Call], borrow: bool) -> None:
        try:
            self._flying.append((calls, self._start(calls, borrow)))
        except Exception:
            self._note(calls, outcomes(self._start, calls))
        self._land(0 if calls[0].on_gpu else self._in_flight - 1)

    def _land(self, keep: int) -> None:
        while len(self._flying) > keep:
            calls, started = self._flying.popleft()
            self._note(calls, outcomes(self._start, calls, started))

    def _note(self, calls: Sequence[Call], ended: Sequence[Outputs | Exception]) -> None:
        self._ended.update(zip(calls, ended, strict=True))
        if self._sorts and calls[-1].merges and isinstance(last := ended[-1], dict):
            size = sum(array.nbytes for array in (*calls[-1].arrays, *last.values()))
            self._rows_ahead = min(_MOST_BYTES * fits_of(calls)[-1].rows // size, _MOST_ROWS)

    def _in_order(self) -> Iterator[Outputs]:
        while self._order and self._order[0] in self._ended:
            if isinstance(outcome := self._ended.pop(self._order.popleft()), Exception):
                raise outcome
            yield outcome
