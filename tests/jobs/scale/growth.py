"""Counts that must not grow with the job, or only slowly. None of them depends on the pace of the host."""

import time

import numpy as np
from mpi4py import MPI
from support import network
from support.scenarios import play
from support.windows import WORLD, locked

from osc_rdma import Win
from osc_rdma._team.agreement import gather_values

ARRIVALS, DEPARTURES = 9, 10  # of the lock, among the words of a control block
WRITER_TICKET = 1 << 32


def peers():
    """Six ranks, on three hosts."""
    network.pretend_hosts(2)

    def reached_by(call):
        win = Win.Allocate(8, comm=WORLD)
        call(win)
        reached = {target.rank for target in win._core.domain.touched}
        win.Free()
        return {rank for rank in reached if rank // 2 != WORLD.rank // 2}

    def on_other_hosts(*distances):
        ranks = {(WORLD.rank + distance) % WORLD.size for distance in distances}
        return ranks - {WORLD.rank, WORLD.rank ^ 1}

    assert reached_by(lambda win: None) == set()
    assert reached_by(Win.Fence) == on_other_hosts(1, 2, 4)
    assert reached_by(lambda win: (win.Lock_all(), win.Unlock_all())) == on_other_hosts(2, 4)
    assert reached_by(lambda win: (win.Lock_all(MPI.MODE_NOCHECK), win.Unlock_all())) == set()


class WithoutGathers(MPI.Intracomm):
    Iallgather = Iallgatherv = None


def values():
    """Values that are the same on all ranks are not gathered."""
    assert list(gather_values(WithoutGathers(WORLD), "same")) == ["same"] * WORLD.size
    for odd_one in range(WORLD.size):
        assert list(gather_values(WORLD, WORLD.rank == odd_one)) == [rank == odd_one for rank in range(WORLD.size)]


def round_trips_behind_writers(lock, unlock):
    """Rank 1 waits half a second for the lock of rank 0, behind the tickets of 1,000 writers."""
    win, round_trips = Win.Allocate(8, comm=WORLD), None
    if WORLD.rank == 0:
        words = np.frombuffer(win._core.domain.memory.control, "u8")
        with locked(win, 0):
            words[ARRIVALS] = 1000 * WRITER_TICKET
            WORLD.Barrier()
            network.wait_until(lambda: words[ARRIVALS] > 1000 * WRITER_TICKET)
            time.sleep(0.5)
            words[DEPARTURES] = 1000 * WRITER_TICKET
    else:
        WORLD.Barrier()
        lock(win)
        round_trips = sum(counts["waits"] for counts in win.stats().values())
        unlock(win)
    win.Free()
    return WORLD.bcast(round_trips, 1)


def queue():
    # The request, and a look for the diagnosis of hangs every half second.
    round_trips = round_trips_behind_writers(lambda win: win.Lock(0), lambda win: win.Unlock(0))
    assert 1 <= round_trips < 6, round_trips
    # Each rest is a quarter of the wait so far: from 1 µs to 0.5 s, that makes 59.
    round_trips = round_trips_behind_writers(Win.Lock_all, Win.Unlock_all)
    assert 4 <= round_trips < 100, round_trips


play(peers, values, queue)
