"""Rank 0 is interrupted in each blocking call while rank 1 holds back. Then both carry on."""

import numpy as np
from mpi4py import MPI
from support.interrupt import assert_interruptible
from support.reporting import finish
from support.windows import expose, group_of, locked

one = np.ones(1, "i8")
with expose("create", np.zeros(1, "i8")) as w, group_of(w.comm, [w.right]) as peer:
    win = w.win
    if w.rank == 1:
        win.Lock(1)
    w.comm.Barrier()
    if w.rank == 0:
        assert_interruptible(win.Lock, 1)
        assert_interruptible(win.Lock, 1, MPI.LOCK_SHARED)
        assert_interruptible(win.Lock_all)
    w.comm.Barrier()
    if w.rank == 1:
        win.Unlock(1)
        for target in (0, 1):  # with no help from the rank that gave up
            with locked(win, target):
                win.Accumulate(one, target)
    w.comm.Barrier()
    with locked(win, w.right):
        win.Accumulate(one, w.right)
    assert w.settled()[0] == 2

    win.Fence()
    win.Accumulate(one, w.right)
    if w.rank == 0:
        assert_interruptible(win.Fence)
    w.comm.Barrier()
    win.Fence()
    assert w.local[0] == 3
    win.Fence(MPI.MODE_NOSUCCEED)

    if w.rank == 0:
        win.Post(peer)
        assert_interruptible(win.Wait)
        w.comm.Barrier()
        win.Wait()
    else:
        w.comm.Barrier()
        win.Start(peer)
        win.Accumulate(one, 0)
        win.Complete()
    assert w.local[0] == (4 if w.rank == 0 else 3)
finish()
