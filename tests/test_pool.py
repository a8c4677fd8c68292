"""The pool's policy, on slots that only record what is done to them. It needs no GPU."""

import threading

import pytest

from trtflow import TrtflowError
from trtflow.runtime.cuda import CudaError
from trtflow.runtime.pool import Pool


class Slot:
    device_bytes, shapes, binds, closed, home = 100, None, 0, False, None

    def __init__(self, profile, *, specialize):
        self.profile, self.is_specialized = profile, specialize

    @property
    def dedicated(self):
        return self.home is not None

    def bind(self, shapes):
        self.shapes, self.binds = shapes, self.binds + 1

    def read_from(self, addresses):
        self.addresses = addresses

    def rehearse(self): ...

    def close(self):
        self.closed = True


JOBS, COMPILING = [], threading.Event()


@pytest.fixture(autouse=True)
def _fresh():
    JOBS.clear()
    COMPILING.clear()


def pool_of(max_graphs=4, max_memory=10**6, one_shape=False, make=Slot):
    return Pool(make, [one_shape], lambda *_: 0, JOBS.append, COMPILING, max_graphs, max_memory)


def call(pool, size, times=1, addresses=None, background=True):
    for _ in range(times):
        pool.give(slot := pool.take(((size,),), None, addresses))
        while background and JOBS:
            JOBS.pop()()
    return slot


def test_a_shape_earns_a_slot_by_recurring_and_no_call_waits_for_its_context():
    pool = pool_of()
    assert not call(pool, 1, 7, background=False).dedicated and not JOBS
    assert not call(pool, 1, 50, background=False).dedicated and len(JOBS) == 1
    JOBS.pop()()
    (slot,) = {call(pool, 1) for _ in range(5)}
    assert slot.dedicated and not slot.is_specialized
    assert call(pool_of(one_shape=True), 1, background=False).dedicated and not JOBS


def test_a_shape_that_compiled_gets_its_slot_at_once_and_warming_specializes_it():
    pool = pool_of()
    call(pool, 1).on_compiled()
    assert (general_kernels := call(pool, 1)).dedicated
    pool.dedicate(((1,),), None)
    assert call(pool, 1).is_specialized and general_kernels.closed and pool.graphs == 1


def test_during_a_compilation_a_call_waits_for_its_own_slot():
    pool = pool_of()
    call(pool, 1, 9)
    own = pool.take(((1,),), None)
    COMPILING.set()
    threading.Timer(0.05, pool.give, [own]).start()
    assert pool.take(((1,),), None) is own


def test_a_larger_size_stands_in_while_a_size_is_in_use():
    pool, small, large = pool_of(one_shape=True), ((1,),), ((2,),)
    pool.dedicate(small, None)
    pool.dedicate(large, None)
    held = [pool.take_any([small, large]) for _ in range(3)]
    assert [slot.shapes for slot in held] == [small, large, small] and pool.graphs == 3


def test_callers_at_the_same_time_never_share_a_slot():
    pool = pool_of()
    call(pool, 1, 9)
    held = [pool.take(((1,),), None) for _ in range(20)]
    assert len(set(held)) == 20 and {slot.shapes for slot in held} == {((1,),)}


@pytest.mark.parametrize("bound", [{"max_graphs": 2}, {"max_memory": 200}])
def test_a_full_pool_gives_way_only_to_a_far_busier_shape(bound):
    pool = pool_of(**bound)
    cold, warm = call(pool, 1, 10), call(pool, 2, 50)
    assert not call(pool, 3, 30).dedicated
    assert call(pool, 3, 10).dedicated
    assert (cold.closed, warm.closed, pool.graphs, pool.memory) == (True, False, 2, 200)


def test_warming_insists_and_no_graphs_means_none():
    pool = pool_of(max_graphs=1)
    busy = call(pool, 1, 100)
    pool.dedicate(((2,),), None)
    assert busy.closed and call(pool, 2).dedicated
    none = pool_of(max_graphs=0)
    none.dedicate(((1,),), None)
    assert not call(none, 1, 50).dedicated


def test_only_a_few_addresses_of_a_shape_get_their_own_slot():
    pool = pool_of(max_graphs=100)
    last = [call(pool, 1, 10, (address,)) for address in range(1, 9)]
    assert all(slot.dedicated for slot in last)
    assert [slot.addresses for slot in last] == [(1,), (2,), (3,), (4,), None, None, None, None]


def test_a_general_slot_is_replaced_before_its_context_grows_large():
    pool = pool_of(max_graphs=0)
    slots = [call(pool, size) for size in range(1000)]
    assert max(slot.binds for slot in slots) == 401 and slots[0].closed


def test_short_of_memory_a_general_slot_serves_and_the_shape_does_not_ask_again():
    class TooLarge(Slot):
        def bind(self, shapes):
            if made.index(self):
                raise CudaError("out of memory")
            super().bind(shapes)

    made = []
    pool = pool_of(make=lambda *a, **k: made.append(TooLarge(*a, **k)) or made[-1])
    assert not call(pool, 1, 100).dedicated
    assert (len(made), made[1].closed, pool.graphs) == (2, True, 0)


def test_closing_closes_idle_slots_now_and_busy_ones_as_they_return():
    pool = pool_of()
    idle, busy = call(pool, 1, 9), pool.take(((2,),), None)
    pool.close()
    assert idle.closed and not busy.closed
    pool.give(busy)
    assert busy.closed
    with pytest.raises(TrtflowError, match="closed"):
        pool.take(((1,),), None)
