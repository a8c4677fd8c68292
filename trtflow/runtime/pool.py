"""Which shapes get a slot of their own, within a bound.

A context takes tens of milliseconds to make, so a shape earns one by recurring, and it is made in
the background. Until then the shape goes to a general slot. A shape that had to be compiled gets
its slot at once, since only a call with a graph never waits for another's compilation. When the
pool is full, a shape displaces only one that is far less used.
"""

import ctypes
import platform
import threading
import time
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
_SECONDS_TO_WAIT = 0.05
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


class Pool:
    """Use it with the CUDA context current."""

    def __init__(
        self,
        make_slot: Callable[..., Slot],
        one_shape: Sequence[bool],
        choose_profile: Callable[[Shapes, int | None], int],
        later: Callable[[Callable[[], None]], None],
        compiling: threading.Event,
        max_graphs: int,
        max_memory: int,
    ) -> None:
        """`make_slot(profile, specialize=...)`; `one_shape` tells which profiles hold just one.

        `later` does a job in the background. `compiling` is set during a run that may compile.
        """
        self._make_slot: Callable[..., Slot] | None = make_slot  # None once closed
        self._one_shape, self._choose_profile = one_shape, choose_profile
        self._later, self._compiling = later, compiling
        self._max_graphs, self._max_memory = max_graphs, max_memory
        self._lock = threading.Lock()
        self._demands: dict[Key, _Demand] = {}
        self._served: dict[Key, _Demand] = {}  # those that have dedicated slots
        self._general: defaultdict[int, list[Slot]] = defaultdict(list)
        self._spares: dict[int, list[Slot]] = {}  # by profile; empty while one is being made
        self._address_sets: Counter[Shapes] = Counter()
        self._evicted: list[Slot] = []
        self._calls = self.graphs = self.memory = 0

    def serves(self, shapes: Shapes, profile: int | None) -> bool:
        """Whether these shapes have a dedicated slot."""
        return (shapes, profile, None) in self._served

    def take(self, shapes: Shapes, profile: int | None, addresses: Addresses | None = None) -> Slot:
        # Any slot but its own would wait for the compiler, and its own come back sooner.
        while self._compiling.is_set() and (own := self._served.get((shapes, profile, None))):
            with suppress(IndexError), self._lock:
                own.uses += 1
                return own.idle.pop()
            time.sleep(2e-4)
        with self._lock:
            self._calls += 1
            if self._calls > _HALF_LIFE or len(self._demands) > _MOST_REMEMBERED:
                self._age()
            for where in (addresses, None) if addresses else (None,):
                demand = self._demand((shapes, profile, where))
                demand.uses += 1
                if demand.idle:
                    return demand.idle.pop()
                demand.misses += 1
                if admitted := self._has_earned(demand) and self._admit(demand):
                    break
            spare = self._take_spare(demand.profile) if admitted else None
        if admitted:
            with suppress(cuda.CudaError):  # short of memory, a general slot may still serve
                return self._make(demand, spare, specialize=True)
        return self._take_general(demand, addresses)

    def take_any(self, choices: Sequence[Shapes]) -> Slot:
        """An idle slot of one of these padded sizes. One comes back sooner than one is made."""
        deadline = None
        while (choices[0], None, None) in self._served:
            with self._lock:
                for shapes in choices:
                    if (demand := self._served.get((shapes, None, None))) and demand.idle:
                        demand.uses += 1
                        return demand.idle.pop()
            deadline = deadline or time.perf_counter() + _SECONDS_TO_WAIT
            if time.perf_counter() > deadline:  # as when a paused `map` holds them
                break
            time.sleep(2e-4)
        return self.take(choices[0], None)

    def _has_earned(self, demand: _Demand) -> bool:
        if self._one_shape[demand.profile] and not demand.key[2]:
            return demand.misses > 0  # a general slot would cost as much to make
        # A second slot for a shape only lets callers overlap, so it must be missed often.
        recurs = demand.misses >= max(_MISSES_TO_EARN, demand.uses // 4 if demand.slots else 0)
        return recurs and self._has_spare(demand.profile)

    def _has_spare(self, profile: int) -> bool:
        """If there is none, one is ordered."""
        if profile not in self._spares:
            self._spares[profile] = []
            self._later(partial(self._make_spare, profile))
        return bool(self._spares[profile])

    def _take_spare(self, profile: int) -> Slot | None:
        return self._spares.pop(profile)[0] if self._spares.get(profile) else None

    def _make_spare(self, profile: int) -> None:
        """Its graph is left to a caller: a capture here would break their device-wide waits."""
        try:
            slot = self._new_slot(profile, specialize=False)
        except TrtflowError:  # short of memory: the general slots go on serving
            return
        with self._lock:
            if self._make_slot:
                self._spares[profile].append(slot)
                return
        slot.close()

    def _take_general(self, demand: _Demand, addresses: Addresses | None) -> Slot:
        shapes, profile = demand.key[0], demand.profile
        with self._lock:
            idle = self._general[profile]
            matching = (index for index, slot in enumerate(idle) if slot.shapes == shapes)
            slot = idle.pop(next(matching, -1)) if idle else None
            if slot and slot.binds >= _MOST_BINDS and self._has_spare(profile):
                self._later(partial(_retire, slot))
                slot = self._take_spare(profile)
        slot = slot or self._new_slot(profile, specialize=False)
        slot.on_compiled = partial(self._after_compiling, demand.key)
        try:
            if slot.shapes != shapes:
                slot.bind(shapes)
            slot.read_from(addresses)
        except BaseException:
            self.give(slot)
            raise
        return slot

    def _after_compiling(self, key: Key) -> None:
        with suppress(TrtflowError):
            self.dedicate(key[0], key[1], insist=False, specialize=False)

    def give(self, slot: Slot) -> None:
        with self._lock:
            idle = slot.home.idle if slot.home else self._general[slot.profile]
            if self._make_slot and len(idle) < _MOST_OF_A_KIND:
                idle.append(slot)
                return
        slot.close()

    def dedicate(
        self,
        shapes: Shapes,
        profile: int | None,
        count: int = 1,
        *,
        insist: bool = True,
        specialize: bool = True,
    ) -> None:
        """Give these shapes `count` dedicated slots now, as far as the bounds allow.

        With `insist`, they displace other shapes' slots. With `specialize`, kernels are compiled for
        just these shapes, and displace the general ones.
        """
        with self._lock:
            demand = self._demand((shapes, profile, None))
            for slot in [each for each in demand.idle if specialize and not each.is_specialized]:
                self._evict(demand, slot)
        while True:
            with self._lock:
                demand = self._demand((shapes, profile, None))
                if demand.slots >= count or not self._admit(demand, insist):
                    return
            slot = self._make(demand, None, specialize=specialize)
            try:
                slot.rehearse()
            finally:
                self.give(slot)

    def add_general(self, profile: int, shapes: Shapes | None) -> None:
        """Have one ready, which has run at `shapes`."""
        if not self._general[profile]:
            slot = self._new_slot(profile, specialize=False)
            try:
                if shapes is not None:
                    slot.bind(shapes)
                    slot.rehearse()
            finally:
                self.give(slot)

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
            self._evict(coldest, coldest.idle[-1])
        demand.misses = 0
        self._count(demand, +1)
        return True

    def _evict(self, demand: _Demand, slot: Slot) -> None:
        demand.idle.remove(slot)
        self._evicted.append(slot)
        self.memory -= slot.device_bytes
        self._count(demand, -1)

    def _count(self, demand: _Demand, change: int) -> None:
        demand.slots += change
        self.graphs += change
        self._served[demand.key] = demand
        if not demand.slots:
            del self._served[demand.key]
        if demand.key[2]:
            self._address_sets += Counter({demand.key[0]: change})

    def _new_slot(self, profile: int, *, specialize: bool) -> Slot:
        if (make_slot := self._make_slot) is None:
            raise TrtflowError("this engine is closed.")
        return make_slot(profile, specialize=specialize)

    def _make(self, demand: _Demand, slot: Slot | None, *, specialize: bool) -> Slot:
        """Out of `slot`, a spare one, or else a new one."""
        self._close(self._evicted)
        try:
            slot = slot or self._new_slot(demand.profile, specialize=specialize)
            slot.bind(demand.key[0])
            slot.read_from(demand.key[2])
        except BaseException:
            if slot:
                slot.close()
            with self._lock:
                self._count(demand, -1)
                demand.misses = -_HALF_LIFE  # not again soon
            raise
        slot.home = demand
        with self._lock:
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
            lists = [*self._general.values(), *self._spares.values()]
            lists += [demand.idle for demand in self._served.values()]
        self._close(self._evicted, *lists)


def _retire(slot: Slot) -> None:
    """glibc keeps what a context has freed, in pieces that the next one does not all reuse."""
    slot.close()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
