"""The handshake, and the cache of IPC handles. EXPECT_IPC says whether ranks can map each other's devices."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.gpu import DeviceArray, stand_in
from support.windows import WORLD, fails_with, locked

from osc_rdma import Win

RIGHT = (WORLD.rank + 1) % WORLD.size
IPC = int(os.environ.get("EXPECT_IPC", "1") == "1" and WORLD.size > 1)


@pytest.fixture
def counts():
    """Collective: a function for how many handles this rank has opened, closed and been asked for in this test."""

    def read():
        WORLD.Barrier()
        values = np.array([stand_in(name).value for name in ("opens", "closes", "exports")])
        WORLD.Barrier()
        return values

    before = read()
    return lambda: (read() - before).tolist()


def attach(win, array):
    win.Attach(array)
    return WORLD.allgather(array.address)[RIGHT]


def test_an_allocation_is_opened_once_and_closed_with_its_last_region(counts):
    pool, win = DeviceArray(np.zeros(64)), Win.Create_dynamic(comm=WORLD)
    parts = [pool.part(0, 32), pool.part(32, 64)]
    addresses = [attach(win, part) for part in parts]
    with locked(win, RIGHT):
        for step in range(32):
            for address in addresses:
                win.Put(np.full(1, step + 1.0), RIGHT, address + 8 * step)
    assert counts()[:2] == [IPC, 0]
    assert_array_equal(pool.get(), np.tile(np.arange(1, 33), 2))
    win.Detach(parts[0])
    assert counts()[:2] == [IPC, 0]
    win.Detach(parts[1])
    assert counts()[:2] == [IPC, IPC]
    with locked(win, RIGHT), fails_with(MPI.ERR_RMA_RANGE):
        win.Put(np.ones(1), RIGHT, addresses[0])
    win.Free()


def test_a_new_allocation_at_the_same_address_gets_a_new_handle(counts):
    win, addresses = Win.Create_dynamic(comm=WORLD), set()
    for turn in range(3):
        memory = DeviceArray(np.zeros(777))
        addresses.add(address := attach(win, memory))
        with locked(win, RIGHT):
            win.Put(np.full(777, turn + 1.0), RIGHT, address)
        WORLD.Barrier()
        assert_array_equal(memory.get(), turn + 1)
        win.Detach(memory)
        memory.free()
    win.Free()
    assert (len(addresses), counts()[:2]) == (1, [3 * IPC, 3 * IPC])


def test_simultaneous_requests_settle_once_and_free_closes(counts):
    memory = DeviceArray(np.zeros(4))
    win, sources = Win.Create(memory, 8, comm=WORLD), [DeviceArray(np.full(1, index + 1.0)) for index in range(4)]
    win.Lock_all()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda index: win.Put(sources[index], RIGHT, index), range(4)))
    win.Unlock_all()
    win.Free()
    opens, closes, exports = counts()
    assert (opens, closes) == (IPC, IPC)
    assert IPC <= exports <= 1
    assert_array_equal(memory.get(), [1, 2, 3, 4])


@pytest.mark.skipif(not IPC, reason="there is no handshake")
@pytest.mark.parametrize(("unready", "opens"), [(2, 1), (5, 0)], ids=["retried", "staged after the last try"])
def test_a_peer_that_is_not_ready_is_asked_a_bounded_number_of_times(counts, unready, opens):
    memory = DeviceArray(np.zeros(4))
    win = Win.Create(memory, comm=WORLD)
    stand_in("unready").value = unready if WORLD.rank == 1 else 0
    WORLD.Barrier()
    if WORLD.rank == 0:
        with locked(win, 1):
            win.Put(np.ones(4), 1)
    win.Free()
    assert counts()[0] == (opens if WORLD.rank == 0 else 0)
    assert stand_in("unready").value == 0
    assert_array_equal(memory.get(), WORLD.rank == 1)


@pytest.mark.skipif(not IPC, reason="a staged copy is complete at once")
def test_a_copy_completes_at_the_flush():
    stand_in("opens")
    memory = DeviceArray(np.zeros(4))
    win = Win.Create(memory, comm=WORLD)
    with locked(win, RIGHT, MPI.LOCK_SHARED):
        win.Put(DeviceArray(np.ones(4)), RIGHT)
        WORLD.Barrier()
        assert_array_equal(memory.get(), 0)
        WORLD.Barrier()
        win.Flush(RIGHT)
        WORLD.Barrier()
        assert_array_equal(memory.get(), 1)
    assert win.stats()["cuda"]["bytes"] == 32
    win.Free()
