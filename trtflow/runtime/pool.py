"""Which shapes get a slot of their own, within a bound.

A dedicated slot takes tens of milliseconds to make, and some hundreds if its kernels are new, so a
shape earns one by recurring. It is made in the background, and until it is there the shape goes to a
general slot. When the pool is full, a shape displaces only one that is far less used.
"""

import ctypes
import platform
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from trtflow.runtime import cuda
from trtflow.runtime.padding import Shapes
from trtflow.runtime.slot import Addresses, Slot
from trtflow.system.errors import TrtflowError

Key = tuple[Shapes, int | None, Addresses | None]
_MISSES_TO_EARN = 8
_MOST_OF_A_KIND = 8  # slots for one shape, and idle general slots of one profile
_MOST_ADDRESS_SETS = 4
_MOST_BINDS = 400  # an RTX 1.6 context keeps some 35 KB of host memory for each change of shape
_MOST_REMEMBERED, _HALF_LIFE = 4096, 20_000


@dataclass(slots=True)
class _Demand:
    key: Key
    profile: int
    idle: list[Slot] = field(default_factory=list)
    slots: int = 0
    uses: int = 0
    misses: int = 0
    pending: int = 0
    """How many of its slots are still being made."""


class Pool:
    """Use it with the CUDA context current. `take` never waits for another caller's slot."""

    def __init__(
        self,
        make_slot: Callable[..., Slot],
        one_shape: Sequence[bool],
        choose_profile: Callable[[Shapes, int | None], int],
        later: Callable[[Callable[[], None]], None],
        max_graphs: int,
        max_memory: int,
    ) -> None:
        """`make_slot(profile, dedicated=...)`; `one_shape` tells which profiles hold just one.

        `later` does a job in the background.
        """
        self._make_slot: Callable[..., Slot] | None = make_slot  # None once closed
        self._one_shape, self._choose_profile, self._later = one_shape, choose_profile, later
        self._max_graphs, self._max_memory = max_graphs, max_memory
        self._lock = threading.Lock()
        self._demands: dict[Key, _Demand] = {}
        self._served: dict[Key, _Demand] = {}  # those that have dedicated slots
        self._general: defaultdict[int, list[Slot]] = defaultdict(list)
        self._address_sets: Counter[Shapes] = Counter()
        self._evicted: list[Slot] = []
        self._calls = self.graphs = self.memory = 0

    def take(self, shapes: Shapes, profile: int | None, addresses: Addresses | None = None) -> Slot:
        idle, earned = None, []
        with self._lock:
            self._calls += 1
            if self._calls > _HALF_LIFE or len(self._demands) > _MOST_REMEMBERED:
                self._age()
            for where in (addresses, None) if addresses else (None,):
                demand = self._demand((shapes, profile, where))
                demand.uses += 1
                if demand.idle:
                    idle = demand.idle.pop()
                    break
                demand.misses += 1
                if self._has_earned(demand) and self._admit(demand):
                    earned.append(demand)
        for each in earned:
            if self._is_made_at_once(each):
                with suppress(cuda.CudaError):  # short of memory, a general slot may still serve
                    return self._make(each)
            else:
                self._later(partial(self._make_quietly, each))
        return idle or self._take_general(shapes, demand.profile, addresses)

    def _is_made_at_once(self, demand: _Demand) -> bool:
        """Where a general slot would cost as much to make."""
        return self._one_shape[demand.profile] and not demand.key[2]

    def _make_quietly(self, demand: _Demand) -> None:
        """The graph is left to a caller: a capture here would break their device-wide waits."""
        with suppress(TrtflowError):  # its calls go on running on general slots
            self.give(self._make(demand, lambda slot: slot.rehearse(capture=False)))

    def _has_earned(self, demand: _Demand) -> bool:
        if self._is_made_at_once(demand):
            return demand.misses > 0
        if demand.pending:
            return False
        # A second slot for a shape only lets callers overlap, so it must be missed often.
        return demand.misses >= max(_MISSES_TO_EARN, demand.uses // 4 if demand.slots else 0)

    def _take_general(self, shapes: Shapes, profile: int, addresses: Addresses | None) -> Slot:
        with self._lock:
            idle = self._general[profile]
            matching = (index for index, slot in enumerate(idle) if slot.shapes == shapes)
            slot = idle.pop(next(matching, -1)) if idle else None
        slot = slot or self._new_slot(profile, dedicated=False)
        try:
            if slot.shapes != shapes:
                slot.bind(shapes)
            slot.read_from(addresses)
        except BaseException:
            self.give(slot)
            raise
        return slot

    def give(self, slot: Slot) -> None:
        with self._lock:
            idle = slot.home.idle if slot.dedicated else self._general[slot.profile]
            if self._make_slot and len(idle) < _MOST_OF_A_KIND and slot.binds < _MOST_BINDS:
                idle.append(slot)
                return
            is_open = self._make_slot is not None
        # Closing waits for any compilation that is under way.
        self._later(partial(_retire, slot)) if is_open else slot.close()

    def dedicate(
        self, shapes: Shapes, profile: int | None, count: int = 1, *, insist: bool = True
    ) -> None:
        """Give these shapes `count` dedicated slots now, as far as the bounds allow.

        With `insist`, they displace other shapes' slots if need be.
        """
        while True:
            with self._lock:
                demand = self._demand((shapes, profile, None))
                if demand.slots - demand.pending >= count or not self._admit(demand, insist):
                    return
            self.give(self._make(demand, lambda slot: slot.rehearse()))

    def add_general(self, profile: int) -> None:
        if not self._general[profile]:
            self.give(self._new_slot(profile, dedicated=False))

    def _demand(self, key: Key) -> _Demand:
        demand = self._demands.get(key)
        if demand is None:
            demand = self._demands[key] = _Demand(key, self._choose_profile(key[0], key[1]))
        return demand

    def _age(self) -> None:
        self._calls = 0
        for demand in self._demands.values():
            demand.uses //= 2
            demand.misses //= 2
        busiest = sorted(self._demands.values(), key=lambda demand: -demand.uses)
        kept = {demand.key: demand for demand in busiest[: _MOST_REMEMBERED // 2] if demand.uses}
        self._demands = kept | self._served

    def _admit(self, demand: _Demand, insist: bool = False) -> bool:
        """Reserve room for one more dedicated slot."""
        shapes, _, addresses = demand.key
        if demand.slots >= _MOST_OF_A_KIND:
            return False
        if addresses and self._address_sets[shapes] >= _MOST_ADDRESS_SETS:
            return False
        while self.graphs >= self._max_graphs or self.memory >= self._max_memory:
            spare = [each for each in self._served.values() if each.idle and each is not demand]
            coldest = min(spare, key=lambda each: each.uses / each.slots, default=None)
            share = demand.uses / (demand.slots + 1)
            if not coldest or not (insist or share > 2 * coldest.uses / coldest.slots + 16):
                return False
            self._evicted.append(coldest.idle.pop())
            self.memory -= self._evicted[-1].device_bytes
            self._count(coldest, -1)
        demand.misses = 0
        demand.pending += 1
        self._count(demand, +1)
        return True

    def _count(self, demand: _Demand, change: int) -> None:
        demand.slots += change
        self.graphs += change
        self._served[demand.key] = demand
        if not demand.slots:
            del self._served[demand.key]
        if demand.key[2]:
            self._address_sets += Counter({demand.key[0]: change})

    def _new_slot(self, profile: int, *, dedicated: bool) -> Slot:
        if (make_slot := self._make_slot) is None:
            raise TrtflowError("this engine is closed.")
        return make_slot(profile, dedicated=dedicated)

    def _make(self, demand: _Demand, ready: Callable[[Slot], None] = lambda slot: None) -> Slot:
        self._close(self._evicted)
        slot = None
        try:
            slot = self._new_slot(demand.profile, dedicated=True)
            slot.bind(demand.key[0])
            ready(slot)  # on its own buffers: the caller's may be gone by now
            slot.read_from(demand.key[2])
        except BaseException:
            if slot:
                slot.close()
            with self._lock:
                self._count(demand, -1)
                demand.pending -= 1
                demand.misses = -_HALF_LIFE  # not again soon
            raise
        slot.home = demand
        with self._lock:
            demand.misses = 0
            demand.pending -= 1
            self.memory += slot.device_bytes
        return slot

    def _close(self, *lists: list[Slot]) -> None:
        """Outside the lock, since closing may wait for another caller's compilation."""
        with self._lock:
            slots = [idle.pop() for idle in lists for _ in range(len(idle))]
        for slot in slots:
            slot.close()

    def close(self) -> None:
        """Slots in use are closed as they come back, and the engine's weights with the last."""
        with self._lock:
            self._make_slot = None
            lists = [*self._general.values(), *(demand.idle for demand in self._served.values())]
        self._close(self._evicted, *lists)


def _retire(slot: Slot) -> None:
    slot.close()
    # glibc keeps what a context has freed, in pieces that the next one does not all reuse.
    if slot.binds >= _MOST_BINDS and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
