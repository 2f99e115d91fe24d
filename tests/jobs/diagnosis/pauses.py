"""Under --check, the first uses of a line are drawn out, so that a race has time to happen. For four ranks.

All bounds are lower ones, on the host's one clock, so no load can break them.
"""

from time import monotonic

import numpy as np
from mpi4py import MPI
from support.reporting import finish
from support.windows import group_of

FIRST, LATER = 0.05, 0.01  # seconds
comm = MPI.COMM_WORLD
rank = comm.rank
win = MPI.Win.Allocate(32, 8, comm=comm)


def timed(call):
    """When it began and ended."""
    comm.Barrier()
    began = monotonic()
    call()
    return began, monotonic()


def put_and_flush():
    win.Put(np.ones(1), 0, rank)
    win.Flush(0)


def lock_unchecked():
    win.Lock(rank, MPI.LOCK_SHARED, MPI.MODE_NOCHECK)
    win.Unlock(rank)


# Ranks leave a fence in steps: up the ranks, and the next time down. So a target stores after its origin has begun.
for step in (rank * FIRST / 10, (3 - rank) * LATER / 10):
    began, ended = timed(win.Fence)
    assert ended - comm.allreduce(began, MPI.MAX) >= step
win.Fence(MPI.MODE_NOSUCCEED)

win.Lock_all()
for pause in (FIRST, LATER):
    began, ended = timed(put_and_flush)
    assert ended - began >= pause
win.Unlock_all()

began, ended = timed(lock_unchecked)
assert ended - began >= FIRST

# Likewise a Post returns late. And with MODE_NOCHECK it is sent late, so that a Start which doesn't wait comes first.
with group_of(comm, [rank]) as own:
    began, ended = timed(lambda: win.Post(own))
    assert ended - began >= FIRST / 4
    win.Start(own)
    win.Complete()
    win.Wait()
    began, ended = timed(lambda: win.Post(own, MPI.MODE_NOCHECK))
    assert ended - began >= FIRST / 2 + FIRST / 4
    win.Start(own, MPI.MODE_NOCHECK)
    win.Complete()
    win.Wait()
win.Free()
finish()
