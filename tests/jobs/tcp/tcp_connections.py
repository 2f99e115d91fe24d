"""Three ranks count their connections: one a lane and direction, made on first use and shared by all windows."""

import numpy as np
from mpi4py import MPI
from support import network
from support.reporting import finish
from support.windows import WORLD, expose, hinted

SMALL, LARGE = np.ones(1), np.ones(1 << 14)


def exchange(w, data):
    """Ranks 0 and 1 begin at the same moment."""
    WORLD.Barrier()
    if w.rank < 2:
        w.win.Lock(1 - w.rank, MPI.LOCK_SHARED)
        w.win.Put(data, 1 - w.rank)
        w.win.Unlock(1 - w.rank)
    WORLD.Barrier()


def assert_lanes(count):
    expected = [count * (rank == 1 - WORLD.rank) for rank in range(3)]
    assert [len(network.dialed(rank)) for rank in range(3)] == expected
    assert network.accepted() == sum(expected)


with expose("create", 0 * LARGE) as first, expose("create-shareable", 0 * LARGE) as second:
    assert_lanes(0)
    exchange(first, SMALL)
    assert_lanes(1)
    exchange(second, SMALL)
    assert_lanes(1)
    exchange(second, LARGE)
    assert_lanes(2)
    exchange(first, LARGE)
    assert_lanes(2)
with hinted(osc_rdma_connect="eager") as info, expose("create", 0 * LARGE, info=info):
    assert [len(network.dialed(rank)) for rank in range(3) if rank != WORLD.rank] == [2, 2]
finish()
