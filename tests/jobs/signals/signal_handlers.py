"""Signal handlers that call the window which they interrupt, that block, and that raise."""

import contextlib
import os
import signal
import time

import numpy as np
from mpi4py import MPI
from support.interrupt import AlarmError, alarm, assert_handler_can_raise, stopped
from support.scenarios import play
from support.windows import WORLD, expose, fails_with, locked

from osc_rdma import Win, direct

one, other_pid = np.ones(1, "i8"), WORLD.allgather(os.getpid())[1 - WORLD.rank]
WIDE = 1 << 13  # elements, under several accumulate locks


def repeat_with_handler(step, handler, times=30):
    """Repeat `step` until that many handlers have run, one after the other. Return how often."""
    handled = steps = 0

    def counted():
        nonlocal handled
        handler()
        handled += 1
        if handled < times:
            signal.setitimer(signal.ITIMER_REAL, 0.0007)

    with alarm(counted, 0.0007):
        while handled < times:
            step()
            steps += 1
    return steps


def accumulates(flavor):
    with expose(flavor, np.zeros(WIDE, "i8")) as w:
        ones = np.ones(WIDE, "i8")

        def add():
            w.win.Accumulate(ones, 0, w.at(0))
            w.win.Flush(0)

        with w.epoch():
            total = WORLD.allreduce(repeat_with_handler(add, add, 30) + 30)
        assert (w.settled() == (total if w.rank == 0 else 0)).all()


def blocks_amid_accumulates(flavor):
    """Each of rank 0's handlers waits until rank 1 has accumulated on the same bytes, and detached a region."""
    with expose(flavor, np.zeros(WIDE, "i8")) as w, w.epoch():
        ones, spare = np.ones(WIDE, "i8"), np.zeros(1)

        def add():
            w.win.Accumulate(ones, 1, w.at(1))
            w.win.Flush(1)

        if w.rank == 0:
            steps = repeat_with_handler(add, lambda: WORLD.sendrecv(None, 1, source=1), 20)
        else:
            steps = 0
            for _ in range(20):
                asked = False
                while not asked:
                    asked = WORLD.Iprobe(0)
                    add()
                    steps += 1
                if flavor.startswith("dynamic"):
                    w.win.Attach(spare)
                    w.win.Detach(spare)
                WORLD.sendrecv(None, 0, source=0)
        total = WORLD.allreduce(steps)
        w.win.Get(ones, 1, w.at(1))
        w.win.Flush(1)
        assert (ones == total).all()


def raises_amid_accumulates(flavor):
    def give_up():
        raise AlarmError

    with expose(flavor, np.zeros(WIDE, "i8")) as w:
        zeros = np.zeros(WIDE, "i8")
        with w.epoch():
            w.win.Rget(zeros, 0, w.at(0)).Wait()  # connects
            for _ in range(30):
                with contextlib.suppress(AlarmError), alarm(give_up, 0.002):
                    while True:
                        w.win.Accumulate(zeros, 0, w.at(0))
            WORLD.Barrier()
            w.win.Accumulate(np.ones(WIDE, "i8"), 0, w.at(0))
        assert (w.settled() == (2 if w.rank == 0 else 0)).all()


def handlers_stay_as_they_are():
    def handler(number, frame):
        raise AssertionError("no signal was sent")

    signal.signal(signal.SIGUSR2, handler)
    with direct.Context() as context, context.expose(np.zeros(1, "i8")) as exposure:
        context.put(exposure.descriptor, one)
    assert signal.getsignal(signal.SIGUSR2) is handler


def blocks_in_a_serving_wait():
    """Rank 1's puts keep rank 0 serving in its wait, so the handler is likely to begin while it does."""
    with expose("create", np.zeros(1, "i8")) as w, w.epoch():
        w.win.Set_num_notify(1)
        for turn in range(1, 21):
            WORLD.Barrier()
            if w.rank == 0:
                with alarm(lambda: WORLD.sendrecv(None, 1, source=1), 0.003):
                    w.win.Wait_notify(0, turn)
                continue
            asked = False
            while not asked:
                asked = WORLD.Iprobe(0)
                w.win.Accumulate(one, 0)
                w.win.Flush(0)
            WORLD.sendrecv(None, 0, source=0)
            w.win.Put_notify(np.array([turn]), 0)
            w.win.Flush(0)
        assert w.local[0] == (20 if w.rank == 0 else 0)


def in_detach():
    """Rank 1 stands still in the middle of a put, and so holds up `Detach`."""
    with expose("dynamic-shareable", np.zeros(1 << 22, "i8")) as w:
        win, first, second, handled = w.win, np.zeros(1), np.zeros(1), []

        def attach_and_detach():
            win.Attach(second)
            assert_handler_can_raise(win.Detach, second)
            os.kill(other_pid, signal.SIGCONT)
            win.Detach(second)
            handled.append(True)

        if w.rank == 1:
            with locked(win, 0):
                source, done = np.ones_like(w.local), WORLD.Ibarrier()
                while not done.Test():
                    win.Put(source, 0, w.at(0))
        else:
            while not handled:  # it may be between two puts
                time.sleep(0.02)
                win.Attach(first)
                with stopped(other_pid), alarm(attach_and_detach, 0.1):
                    win.Detach(first)
            WORLD.Ibarrier().Wait()
            for region in (first, second):
                with fails_with(MPI.ERR_RMA_ATTACH, "no attached region"):
                    win.Detach(region)
        assert (w.settled() == 1 - w.rank).all()


def in_fence():
    win, handled = Win.Allocate(8, comm=WORLD), []

    def fence_again():
        with fails_with(MPI.ERR_RMA_SYNC, "still waiting"):
            win.Fence()
        handled.append(True)
        WORLD.Barrier()

    if WORLD.rank == 0:
        with alarm(fence_again, 0.1):
            win.Fence()
        assert handled
    else:
        WORLD.Barrier()
        win.Fence()
    win.Free()


def in_direct():
    with direct.Context() as context:
        memory, result = np.zeros(2, "i8"), np.zeros(2, "i8")
        descriptor = WORLD.allgather(context.expose(memory).descriptor)[1 - WORLD.rank]
        counts = [0, 0]

        def put(index):
            counts[index] += 1
            context.put_async(descriptor, np.array([counts[index]]), 8 * index, on_done=lambda transfer: None)
            context.quiet()

        repeat_with_handler(lambda: put(0), lambda: put(1), 100)
        context.get(descriptor, result)
        assert result.tolist() == counts


def overdue():
    """A handler that can be put off no longer gets an error in place of a deadlock."""
    with direct.Context() as context:
        memory, handled = np.zeros(1, "i8"), []
        descriptor = WORLD.bcast(context.expose(memory).descriptor, root=1)

        def complete_too():
            with fails_with(MPI.ERR_OTHER, "signal handler"):
                context.quiet()
            handled.append(True)
            os.kill(other_pid, signal.SIGCONT)

        if WORLD.rank == 0:
            context.put(descriptor, one)
            with stopped(other_pid), alarm(complete_too, 0.1):
                context.put(descriptor, 2 * one)
            assert handled
        WORLD.Barrier()
        assert memory[0] == 2 * WORLD.rank


play(
    accumulates,
    blocks_amid_accumulates,
    raises_amid_accumulates,
    handlers_stay_as_they_are,
    blocks_in_a_serving_wait,
    in_detach,
    in_fence,
    in_direct,
    overdue,
)
