"""Arrays and stores end once all ranks have dropped them, and no sooner."""

import copy
import gc
import weakref

import numpy as np
import pytest
from mpi4py import MPI
from support.windows import WORLD, expose

import osc_rdma
from osc_rdma import GlobalArray, Store


@pytest.fixture(autouse=True)
def without_collections():
    gc.collect()
    osc_rdma.share(0)
    gc.disable()  # no cycle may hold them
    yield
    gc.enable()


def new_array(comm=WORLD):
    return GlobalArray.from_local(np.full(2, comm.rank + 1), comm, ghosts=1, periodic=True)


def new_store(comm=WORLD):
    return Store.from_local([comm.rank + 1], comm)


def memory_of(thing):
    domain = thing._domain if isinstance(thing, GlobalArray) else thing._owners._relay._domain
    return weakref.ref(domain.memory.view.owner)


@pytest.mark.parametrize("make", [new_array, new_store])
@pytest.mark.parametrize(
    "call",
    [GlobalArray.sync, lambda _: osc_rdma.share(0), lambda _: new_store().free(), lambda _: new_array().free()],
    ids=["sync", "share", "Store", "GlobalArray"],
)
def test_memory_returns_in_the_next_collective_call_after_the_last_rank_has_dropped_it(make, call):
    with GlobalArray(1) as other:
        thing = make()
        memory = memory_of(thing)
        if WORLD.rank:
            del thing
        call(other)
        assert memory()
        if WORLD.rank == 0:
            assert thing[-1] == WORLD.size
            del thing
        call(other)
        assert not memory()


def test_a_call_on_a_larger_communicator_ends_those_of_its_parts():
    half = WORLD.Split(WORLD.rank % 2)
    memories = [memory_of(make(comm)) for comm in (half, MPI.COMM_SELF) for make in (new_array, new_store)]
    half.Free()
    osc_rdma.share(0)
    assert not any(memory() for memory in memories)


def test_what_was_taken_from_an_array_or_store_outlives_it():
    local, reader, batch = new_array().local, new_array().reader(), new_store().take_async([-1])
    pending = new_array().take_async([-1])
    array = new_array()
    padded, update = array.padded, array.update_ghosts_async()
    del array
    osc_rdma.share(0)
    update.wait()
    assert (local[0], padded[0]) == (WORLD.rank + 1, WORLD.rank or WORLD.size)
    assert reader[-1] == batch.wait().values == pending.wait() == WORLD.size


def test_a_store_lasts_while_a_worker_reads_it():
    store = new_store()
    worker, memory = copy.deepcopy(store), memory_of(store)
    assert worker[0] == 1
    del store
    osc_rdma.share(0)
    assert worker[-1] == WORLD.size
    with GlobalArray(1) as other:
        other.sync()
        del worker
        while WORLD.allreduce(memory() is not None):  # the relay's thread ends a moment after the link
            other.sync()


def test_a_fence_that_follows_a_put_learns_of_what_one_rank_has_dropped():
    with expose("create", np.zeros(1)) as w:
        for _ in range(2):  # the first connects
            w.win.Fence()
            memory = memory_of(new_array(MPI.COMM_SELF)) if w.rank == 0 else lambda: None
            w.win.Put(np.ones(1), w.right)
            w.win.Fence(MPI.MODE_NOSUCCEED)
            assert not memory()
