"""The pool's policy, on slots that only record what is done to them. It needs no GPU."""

import pytest

from trtflow import TrtflowError
from trtflow.runtime.cuda import CudaError
from trtflow.runtime.pool import Pool


class Slot:
    device_bytes, shapes, binds, closed = 100, None, 0, False

    def __init__(self, profile, *, dedicated):
        self.profile, self.dedicated = profile, dedicated

    def bind(self, shapes):
        self.shapes, self.binds = shapes, self.binds + 1

    def read_from(self, addresses):
        self.addresses = addresses

    def rehearse(self, capture=True):
        self.graph = capture

    def close(self):
        self.closed = True


def pool_of(max_graphs=4, max_memory=10**6, one_shape=False, make=Slot, later=lambda job: job()):
    return Pool(make, [one_shape], lambda shapes, profile: 0, later, max_graphs, max_memory)


def call(pool, size, times=1, addresses=None):
    for _ in range(times):
        pool.give(slot := pool.take(((size,),), None, addresses))
    return slot


def test_a_shape_earns_a_slot_on_its_eighth_call_and_no_call_waits_for_it():
    jobs = []
    pool = pool_of(later=jobs.append)
    assert not call(pool, 1, 7).dedicated and not jobs
    assert not call(pool, 1, 50).dedicated and len(jobs) == 1
    jobs.pop()()
    slots = {call(pool, 1) for _ in range(5)}
    assert [(slot.dedicated, slot.graph) for slot in slots] == [(True, False)]
    assert call(pool_of(one_shape=True, later=jobs.append), 1).dedicated and not jobs


def test_warming_does_not_wait_for_the_background():
    pool = pool_of(later=lambda job: None)
    call(pool, 1, 8)
    pool.dedicate(((1,),), None)
    assert call(pool, 1).dedicated


def test_callers_at_the_same_time_never_share_a_slot():
    pool = pool_of()
    call(pool, 1, 8)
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
    assert max(slot.binds for slot in slots) == 400 and slots[0].closed


def test_short_of_memory_a_general_slot_serves_and_the_shape_does_not_ask_again():
    asked = []

    def make(profile, *, dedicated):
        if dedicated:
            asked.append(profile)
            raise CudaError("out of memory")
        return Slot(profile, dedicated=False)

    pool = pool_of(make=make)
    assert not call(pool, 1, 100).dedicated
    assert (len(asked), pool.graphs) == (1, 0)


def test_closing_closes_idle_slots_now_and_busy_ones_as_they_return():
    pool = pool_of()
    idle, busy = call(pool, 1, 9), pool.take(((2,),), None)
    pool.close()
    assert idle.closed and not busy.closed
    pool.give(busy)
    assert busy.closed
    with pytest.raises(TrtflowError, match="closed"):
        pool.take(((1,),), None)
