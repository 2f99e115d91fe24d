"""What a call promises to have completed is complete, also where a signal travels along with the transfers."""

import contextlib

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import WORLD, dynamic_over, expose, fails_with, hinted, locked


def test_a_get_into_the_own_window_has_landed_when_peers_leave_the_fence():
    with expose("create", np.zeros(2, "i8")) as w:
        seen, rounds = np.zeros(1, "i8"), w.scaled(1000, 10)
        for turn in range(1, rounds):
            w.local[0] = turn
            w.win.Fence()
            if w.rank == 0:
                w.win.Get(w.local[1:], w.right)
            w.win.Fence()
            if w.left == 0:
                w.win.Get(seen, 0, 8)
            w.win.Fence()
            assert w.left != 0 or seen[0] == turn


def test_a_flush_completes_a_notification_without_data():
    with expose("create", np.zeros(1)) as w:
        w.win.Set_num_notify(1)
        with w.epoch():
            for _ in range(w.scaled(100, 5)):
                w.win.Put_notify(b"", w.right)
                w.win.Flush(w.right)
                w.comm.Barrier()
                assert w.win.Reset_notify_value() == 1
                w.comm.Barrier()


@pytest.mark.unchecked("it gets a flag that is being put")
def test_polling_own_memory_with_flushes_lets_the_mpi_beneath_deliver():
    with expose("create", np.zeros(1)):  # this leaves an agent with nothing to serve
        pass
    with hinted(osc_rdma_transports="shm,mpi") as info, expose("create", np.zeros(1, "i8"), info=info) as w:
        flag = np.zeros(1, "i8")
        with w.epoch():
            w.comm.Barrier()
            if w.rank == w.size - 1:
                w.win.Put(np.ones(1, "i8"), 0)
                w.win.Flush(0)
            while w.rank == 0 and not flag[0]:
                w.win.Get(flag, 0)
                w.win.Flush(0)
        assert w.settled()[0] == (w.rank == 0)


@pytest.mark.parametrize("closing", ["unlock", "fence"])
def test_a_large_put_to_a_detached_region_is_refused_and_the_window_goes_on(closing):
    pool = np.zeros(32 << 20, "u1")
    gone, kept = pool[:-8], pool[-8:]
    with dynamic_over(pool) as w:
        w.win.Attach(gone)
        w.win.Attach(kept)
        w.comm.Barrier()
        with locked(w.win, w.right):
            w.win.Put(b"\0", w.right, w.at(w.right))
        w.comm.Barrier()
        w.win.Detach(gone)
        w.comm.Barrier()
        begin, end = (w.win.Fence,) * 2 if closing == "fence" else (w.win.Lock_all, w.win.Unlock_all)
        begin()
        with fails_with(MPI.ERR_RMA_RANGE):
            try:
                w.win.Put(np.ones(gone.size, "u1"), w.right, w.at(w.right))
            except MPI.Exception:
                with contextlib.suppress(MPI.Exception):  # a fence also fails here if another rank is refused late
                    end()
                raise
            end()
        with w.epoch("lock"):
            w.win.Put(b"\7" * 8, w.right, w.at(w.right, gone.size))
        WORLD.Barrier()
        assert not gone.any()
        assert_array_equal(kept, 7)


@pytest.mark.parametrize("flavor", ["create", "dynamic"])
def test_large_transfers_arrive_whole_at_any_distance_within_a_page(flavor):
    """Origin and target may split the copy between them, and the way depends on the two addresses."""
    sizes = (1 << 19) + 1, (9 << 19) - 5
    with expose(flavor, np.zeros(sizes[-1] + 4096, "u1")) as w:
        pool, base = np.zeros(sizes[-1] + 4096, "u1"), w.comm.allgather(w.local.ctypes.data)[w.right]
        for distance in (0, 8, -16) if not w.slow else (8,):
            for size in sizes[: w.scaled(2, 1)]:
                local = pool[(base - pool.ctypes.data - distance) % 4096 :][:size]
                local[:] = sent = np.random.default_rng(size + distance).integers(1, 256, size, "u1")
                with w.epoch():
                    w.win.Put(local, w.right, w.at(w.right))
                    w.win.Flush(w.right)
                    local[:] = 0
                    w.win.Get(local, w.right, w.at(w.right))
                assert np.array_equal(local, sent)
                assert np.array_equal(w.settled()[:size], sent)
