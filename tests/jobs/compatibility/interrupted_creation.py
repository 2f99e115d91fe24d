"""Rank 0 is interrupted in a collective that makes something, and goes on to other work. The others come late."""

import contextlib
import signal

import numpy as np
import pytest
from mpi4py import MPI
from support.interrupt import assert_interruptible
from support.process import MIB
from support.reporting import finish
from support.windows import WORLD, expose, locked

# All is loaded beforehand: an interrupt during an import would come before the rank has joined the call.
import osc_rdma._data.store.creation
from osc_rdma import GlobalArray, Store, Win, direct, share, tasks

SIZE = MIB
MAKERS = [
    lambda comm: Win.Allocate(SIZE, comm=comm),
    lambda comm: Win.Allocate(16 * SIZE, comm=comm),
    lambda comm: Win.Allocate_shared(SIZE, comm=comm),
    lambda comm: Win.Create(np.zeros(SIZE, "u1"), comm=comm),
    lambda comm: Win.Create(osc_rdma.zeros(SIZE, "u1"), comm=comm),
    lambda comm: Win.Create_dynamic(comm=comm),
]
OTHER_MAKERS = [
    lambda comm: GlobalArray(8, comm=comm),
    lambda comm: Store.from_local([1], comm),
    lambda comm: share(np.ones(1), comm),
    lambda comm: tasks(8, comm),
    direct.Context,
]


def time_out(call, *arguments):
    """A handler's ordinary exception is an interrupt too."""

    def expire(*details):
        raise TimeoutError

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    with pytest.raises(TimeoutError):
        call(*arguments)


def check(make, earlier_windows, interrupt):
    comm = WORLD.Dup()
    for _ in range(earlier_windows):
        make(comm).Free()
    if WORLD.rank == 0:
        interrupt(make, comm)
        later = [np.zeros(SIZE, "u1"), osc_rdma.zeros(SIZE, "u1"), osc_rdma.zeros(2000, "u1")]
    WORLD.Barrier()
    if WORLD.rank > 0:
        with contextlib.suppress(MPI.Exception):
            win = make(comm)
            with locked(win, 0), contextlib.suppress(MPI.Exception):
                win.Put(np.full(SIZE, 7, "u1"), 0)
            win.Free()
            raise AssertionError("a window that rank 0 never had was freed without it")
    WORLD.Barrier()
    assert WORLD.rank > 0 or not any(each.any() for each in later)
    with expose("create", np.zeros(1), comm) as w:  # the communicator is still good
        with w.epoch("fence"):
            w.win.Accumulate(np.ones(1), w.right)
        assert w.local[0] == 1


for make in MAKERS:
    for earlier_windows in range(3):  # a new team, one without a private communicator, and one that needs nothing
        check(make, earlier_windows, time_out if earlier_windows % 2 or make is MAKERS[2] else assert_interruptible)
for make in OTHER_MAKERS:
    check(make, 0, assert_interruptible)

# Rank 0 goes from one interrupt to the next call, which must not replace what the late ranks have yet to read.
comm = WORLD.Dup()
for _ in range(2):
    Win.Allocate(1, comm=comm).Free()
if WORLD.rank == 0:
    for size in (111, 222, 333):
        time_out(Win.Allocate, size, 1, MPI.INFO_NULL, comm)
WORLD.Barrier()
if WORLD.rank > 0:
    assert len(Win.Allocate(1, comm=comm).Shared_query(0)[0]) == 111
win = Win.Allocate(444, comm=comm)
assert len(win.Shared_query(0)[0]) == 444
win.Free()

with expose("allocate", np.zeros(1)) as w:
    if w.rank == 0:
        assert_interruptible(w.win.Set_num_notify, 1)
    Win.Allocate_shared(8, comm=WORLD).Free()
    w.win.Set_num_notify(1)
    with w.epoch():
        w.win.Put_notify(np.ones(1), w.right)
        assert w.win.Wait_notify() == 1
finish()
