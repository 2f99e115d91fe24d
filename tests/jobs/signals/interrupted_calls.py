"""Rank 0 is interrupted in the blocking calls that `interrupted.py` leaves out. Then both ranks carry on."""

import contextlib
import os
import threading

import numpy as np
from mpi4py import MPI
from support.interrupt import assert_handler_can_raise, assert_interruptible, stopped
from support.scenarios import play
from support.windows import WORLD, expose, group_of, locked

from osc_rdma import GlobalArray, Store, Win, direct

one, other_pid = np.ones(1, "i8"), WORLD.allgather(os.getpid())[1 - WORLD.rank]


def interrupt(call, *arguments):
    assert_handler_can_raise(call, *arguments)
    assert_interruptible(call, *arguments)


def before_rank_1(call, *arguments):
    """Collective: rank 0 is interrupted in the call, and repeats it once rank 1 makes it too."""
    if WORLD.rank == 0:
        interrupt(call, *arguments)
    WORLD.Barrier()
    call(*arguments)


def late_peer():
    with expose("create", np.zeros(1, "i8")) as w, group_of(WORLD, [w.right]) as peer:
        win = w.win
        win.Set_num_notify(1)
        if w.rank == 0:
            interrupt(win.Start, peer)
            interrupt(win.Wait_notify)
        WORLD.Barrier()
        win.Post(peer)
        win.Start(peer)
        win.Put_notify(one, w.right)
        win.Complete()
        assert win.Wait_notify() == 1
        win.Wait()
        assert w.local[0] == 1
    win = Win.Allocate(8, comm=WORLD)
    before_rank_1(win.Free)
    assert not win

    array = GlobalArray(2, "i8", ghosts=1, periodic=True)
    for value in (5, 6, 0):
        array.local[...] = value * (1 + WORLD.rank)
        before_rank_1(array.update_ghosts)
        assert array.padded[0] == value * (2 - WORLD.rank)
    before_rank_1(array.sync)
    GlobalArray(2)  # dropped, so that the next call has more to do
    before_rank_1(array.sync)
    with array.lock() if WORLD.rank == 1 else contextlib.nullcontext():
        WORLD.Barrier()
        if WORLD.rank == 0:
            interrupt(lambda: array.lock().__enter__())
            interrupt(array.wait_until, 0, bool)
        WORLD.Barrier()
    with array.lock():
        array[0] += 1
    assert array.wait_until(0, lambda value: value == 2) == 2
    array.sync()
    before_rank_1(array.free)


def stopped_target():
    """Each call needs the target's agent."""
    with expose("create", np.zeros(1, "i8")) as w, group_of(WORLD, [w.right]) as peer:
        win, fetched = w.win, np.zeros(1, "i8")

        def stall(call, *arguments):
            with stopped(other_pid):
                win.Get_accumulate(one, fetched, 1)
                interrupt(call, *arguments)
            call(*arguments)

        if w.rank == 0:
            win.Lock(1)
            win.Rget(fetched, 1).Wait()  # connects
            stall(win.Flush, 1)
            stall(win.Flush_local, 1)
            stall(win.Flush_all)
            stall(win.Flush_local_all)
            stall(lambda: win.Rget_accumulate(one, np.zeros(1, "i8"), 1, op=MPI.NO_OP).Wait())
            stall(win.Unlock, 1)
            win.Lock_all()
            stall(win.Unlock_all)
            win.Start(peer)
            stall(win.Complete)
            assert fetched[0] == 7
        else:
            win.Post(peer)
            win.Wait()
        with locked(win, 1):
            win.Accumulate(one, 1)
        assert w.settled()[0] == 10 * w.rank


def checked_lock():
    """Under `--check`, an exclusive `Lock` that has its lock still waits for rank 0's clock."""
    with expose("create", np.zeros(1, "i8")) as w:
        if w.rank == 1:
            with locked(w.win, 1, MPI.LOCK_EXCLUSIVE):  # connects
                pass
            with stopped(other_pid):
                interrupt(w.win.Lock, 1, MPI.LOCK_EXCLUSIVE)
            with locked(w.win, 1, MPI.LOCK_EXCLUSIVE):
                w.win.Put(one, 1)
        assert w.settled()[0] == w.rank


def direct_waits():
    context, memory, result = direct.Context(allow_allocate=True), np.zeros(1, "i8"), np.zeros(1, "i8")
    descriptor = WORLD.bcast(context.expose(memory).descriptor, root=1)
    if WORLD.rank == 0:
        context.put(descriptor, one)
        with stopped(other_pid):
            transfer = context.get_async(descriptor, result)
            interrupt(transfer.wait)
            interrupt(context.quiet)
            interrupt(context.allocate, 1, 8)
            context.fence()
            context.put_async(descriptor, 2 * one)  # neither waits
        transfer.wait()
        assert result[0] == 1
        assert context.allocate(1, 16).nbytes == 16
        go = threading.Event()
        context.put_async(descriptor, one, on_done=lambda transfer: go.wait())
        interrupt(context.quiet)
        go.set()
        context.quiet()
    WORLD.Barrier()
    context.close()


def spread_data():
    """Nothing that is only begun waits for a stopped owner, and nothing else waits for it unless it is touched."""
    with Store.from_local([np.arange(2 + WORLD.rank)]) as store, GlobalArray(2, "i8") as array:
        if WORLD.rank == 0:
            store[1], array[1]  # connect
            with stopped(other_pid):
                batch, put, read = store.take_async([1, 0]), array.put_async(1, 7), array.take_async([0, 1])
                assert not (batch.test() or put.test() or read.test())
                assert (store[0].tolist(), array.fetch_op([0], 1).tolist()) == ([0, 1], [0])
                for pending in (batch, put, read):
                    interrupt(pending.wait)
            assert batch.wait().values.tolist() == [0, 1, 2, 0, 1]
            put.wait()
            assert (read.wait()[0], array[1]) == (0, 7)
        WORLD.Barrier()


play(late_peer, stopped_target, checked_lock, direct_waits, spread_data)
