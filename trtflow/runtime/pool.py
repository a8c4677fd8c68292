"""Which shapes get a slot of their own, within a bound.

A dedicated slot takes tens of milliseconds to make and some hundreds to specialize, so a shape
earns one by recurring, and it is made in the background. Meanwhile, and for rare shapes, calls go
to general slots. When the pool is full, a shape displaces only one that is far less used.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from trtflow.backends.tensorrt.engine import NativeEngine
from trtflow.flow.errors import TrtflowError
from trtflow.runtime import cuda
from trtflow.runtime.base import Shapes
from trtflow.runtime.slot import Addresses, Slot

Key = tuple[Shapes, int | None, Addresses | None]
_MISSES_TO_EARN = 4
_MOST_OF_A_KIND = 8  # slots for one shape, and idle general slots of one profile
_MOST_ADDRESS_SETS = 4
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
    """Use it with the CUDA context current. `take` never waits for another caller."""

    def __init__(
        self,
        engine: NativeEngine,
        device: cuda.Device,
        choose_profile: Callable[[Shapes, int | None], int],
        max_graphs: int,
        max_memory: int,
    ) -> None:
        self._engine, self._device, self._choose_profile = engine, device, choose_profile
        self._max_graphs, self._max_memory = max_graphs, max_memory
        self._lock = threading.Lock()
        self._demands: dict[Key, _Demand] = {}
        self._served: dict[Key, _Demand] = {}  # those that have dedicated slots
        self._general: defaultdict[int, list[Slot]] = defaultdict(list)
        self._address_sets: Counter[Shapes] = Counter()
        self._calls = self.graphs = self.memory = 0
        self._maker: threading.Thread | None = None
        self._closed = False

    def take(self, shapes: Shapes, profile: int | None, addresses: Addresses | None = None) -> Slot:
        with self._lock:
            if self._closed:
                raise TrtflowError("this engine is closed.")
            engine = self._engine
            self._calls += 1
            if self._calls > _HALF_LIFE or len(self._demands) > _MOST_REMEMBERED:
                self._age()
            for where in (addresses, None) if addresses else (None,):
                demand = self._demand((shapes, profile, where))
                demand.uses += 1
                if demand.idle:
                    return demand.idle.pop()
                demand.misses += 1
                # One shape needs no specializing, so a general slot would cost as much to make.
                at_once = not where and engine.profiles[demand.profile].is_one_shape
                earned = demand.misses >= _MISSES_TO_EARN and self._maker is None
                admitted = (at_once or earned) and self._admit(demand)
                if admitted and not at_once:
                    self._maker = threading.Thread(target=self._make_aside, args=[demand])
                    self._maker.start()
            idle = self._general[demand.profile]
            slot = self._take_general(idle, shapes) if not (admitted and at_once) else None
        if admitted and at_once:
            return self._make(demand, rehearse=False)
        slot = slot or Slot(engine, self._device, demand.profile, dedicated=False)
        try:
            if slot.shapes != shapes:
                slot.bind(shapes)
            slot.read_from(addresses)
        except BaseException:
            self.give(slot)
            raise
        return slot

    @staticmethod
    def _take_general(idle: list[Slot], shapes: Shapes) -> Slot | None:
        matching = (index for index, slot in enumerate(idle) if slot.shapes == shapes)
        return idle.pop(next(matching, -1)) if idle else None

    def give(self, slot: Slot) -> None:
        with self._lock:
            idle = slot.home.idle if slot.dedicated else self._general[slot.profile]
            if not self._closed and len(idle) < _MOST_OF_A_KIND:
                idle.append(slot)
                return
        slot.close()

    def dedicate(self, shapes: Shapes, profile: int | None, count: int = 1) -> None:
        """Give these shapes `count` dedicated slots now, as far as the bounds allow."""
        while True:
            if maker := self._maker:
                maker.join()
            with self._lock:
                demand = self._demand((shapes, profile, None))
                if demand.slots >= count or not self._admit(demand, insist=True):
                    return
            self.give(self._make(demand, rehearse=True))

    def _demand(self, key: Key) -> _Demand:
        demand = self._demands.get(key)
        if demand is None:
            profile = self._choose_profile(key[0], key[1])
            demand = self._demands[key] = _Demand(key, profile)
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
        if self._closed or demand.slots >= _MOST_OF_A_KIND:
            return False
        if addresses and self._address_sets[shapes] >= _MOST_ADDRESS_SETS:
            return False
        while self.graphs >= self._max_graphs or self.memory >= self._max_memory:
            spare = [each for each in self._served.values() if each.idle and each is not demand]
            coldest = min(spare, key=lambda each: each.uses / each.slots, default=None)
            share = demand.uses / (demand.slots + 1)
            if not coldest or not (insist or share > 2 * coldest.uses / coldest.slots + 8):
                return False
            slot = coldest.idle.pop()
            self.memory -= slot.device_bytes
            self._count(coldest, -1)
            slot.close()
        demand.misses = 0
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

    def _make(self, demand: _Demand, *, rehearse: bool) -> Slot:
        slot = None
        try:
            slot = Slot(self._engine, self._device, demand.profile, dedicated=True)
            slot.bind(demand.key[0])
            if rehearse:
                slot.rehearse()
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

    def _make_aside(self, demand: _Demand) -> None:
        try:
            # A shape that can't have a slot, as when memory is short, goes on in general ones.
            with self._device, suppress(TrtflowError):
                self.give(self._make(demand, rehearse=True))
        finally:
            self._maker = None

    def close(self) -> None:
        """Slots in use are closed as they come back."""
        with self._lock:
            self._closed, maker = True, self._maker
            lists = [*self._general.values(), *(demand.idle for demand in self._served.values())]
            slots = [idle.pop() for idle in lists for _ in range(len(idle))]
        if maker and maker is not threading.current_thread():
            maker.join()
        for slot in slots:
            slot.close()

    def forget_engine(self) -> None:
        """Its weights are freed once the last call in flight has ended."""
        del self._engine
