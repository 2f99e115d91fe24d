"""Requests while their target is stopped, has detached their memory, or dies; and flushes that overlap on `mpi`."""

import atexit
import os
import signal
import sys
import threading
import time

import mpi4py
import numpy as np

if "serialized" in sys.argv:
    mpi4py.rc.thread_level = "serialized"
from mpi4py import MPI
from support import network
from support.process import MIB, wait_until_stopped
from support.regions import GONE, detach_second, two_regions, visit_both
from support.reporting import abort, report
from support.scenarios import play
from support.windows import WORLD, expose, fails_with

from osc_rdma import Win
from osc_rdma._system.errors import PEER_LOST
from osc_rdma._system.native import NativeWin
from osc_rdma._transports.mpi import open_mpi, windows


def stop_rank_1(pid):
    """Ranks 0 and 1 call this."""
    if WORLD.rank == 1:
        WORLD.recv(source=0)
        os.kill(pid, signal.SIGSTOP)
    else:
        WORLD.send(None, 1)
        wait_until_stopped(pid)


def refuse_our_threads():
    start = threading.Thread.start

    def start_unless_ours(thread):
        if thread.name.startswith("osc_rdma"):
            raise RuntimeError("can't start new thread")
        start(thread)

    threading.Thread.start = start_unless_ours


def stopped(hindrance=None):
    """Report whether the calls returned before their target went on, which it does unasked after a second."""
    initial = np.arange(MIB // 2)
    with expose("create", initial) as w, w.epoch():
        if hindrance == "threadless":
            refuse_our_threads()
        large, small, one = np.zeros_like(initial[4:]), np.zeros((2, 1), "i8"), np.ones(1, "i8")
        for buffer in (large, small[0]):  # so that all connections exist
            w.win.Rget(buffer, 1, 32).Wait()
            buffer[:] = 0
        stop_rank_1(pid := WORLD.allgather(os.getpid())[1])
        if w.rank == 0:
            timer = threading.Timer(1, os.kill, (pid, signal.SIGCONT))
            timer.start()
            requests = [
                w.win.Rput(one, 1),
                w.win.Raccumulate(one, 1, 8),
                w.win.Rget_accumulate(one, small[0], 1, 16),
                w.win.Rget(small[1], 1, 24),
                w.win.Rget(large, 1, 32),
            ]
            overlaps = not requests[3].Test()
            assert overlaps or MPI.Request.Testall(requests)
            report("requests:", "overlap" if overlaps else "finished")
            if overlaps:
                assert timer.is_alive()
                timer.cancel()
                os.kill(pid, signal.SIGCONT)
            MPI.Request.Waitall(requests)
            assert small.ravel().tolist() == [2, 3]
            assert (large == initial[4:]).all()
            w.win.Flush(1)
        WORLD.Barrier()
        assert w.rank == 0 or w.local[:4].tolist() == [1, 2, 3, 3]


def refused():
    """The origin remembers a region that the target has detached, so only the target can refuse the transfer."""
    with two_regions() as w:
        with w.epoch():
            visit_both(w)
            detach_second(w)
            got, places = np.full((3, 1), -1), (0, GONE, 1)
            requests = [w.win.Rget(word, w.right, w.at(w.right, at)) for word, at in zip(got, places, strict=True)]
            MPI.Request.Waitall(requests[::2])
            with fails_with(MPI.ERR_RMA_RANGE, "no longer attached"):
                requests[1].Wait()
            w.win.Flush(w.right)
            assert got.ravel().tolist() == [0, -1, 1]
        WORLD.Barrier()


def dead():
    network.pretend_hosts(1)
    win, word = Win.Create(np.zeros(1), comm=WORLD), np.zeros(1)
    win.Lock_all()
    win.Rget(word, 1).Wait()
    stop_rank_1(pid := WORLD.allgather(os.getpid())[1])
    requests = [win.Rget(word, 1), win.Rget(word, 1)]
    os.kill(pid, signal.SIGKILL)
    with fails_with(PEER_LOST):
        MPI.Request.Waitany(requests[:1])
    with fails_with(PEER_LOST):
        requests[1].Wait()
    report("raised:", "both")
    abort()


def flush_all():
    calls = []

    class Recording(NativeWin):
        def Flush(self, rank):
            calls.append(rank)
            super().Flush(rank)

        def Flush_all(self):
            calls.append("all")
            super().Flush_all()

    windows.NativeWindows.window_class = open_mpi.Windows.window_class = Recording
    with expose("create", np.zeros(WORLD.size, "i8")) as w:
        with w.epoch():
            for target in range(w.size):
                w.win.Put(np.array([w.rank + 1]), target, 8 * w.rank)
            calls.clear()
            w.win.Flush_all()
            assert calls == ["all"]
        assert w.settled().tolist() == list(range(1, w.size + 1))


def deferred_refusal():
    """On `mpi`, the first transfer of an epoch finds out late that its region has gone. Those behind it are sound."""
    one, old = np.ones(1, "i8"), np.zeros(1, "i8")
    with two_regions() as w:
        with w.epoch():
            visit_both(w)
        detach_second(w)
        with w.epoch():
            w.win.Accumulate(one, w.right, w.at(w.right, GONE))
            w.win.Accumulate(one, w.right, w.at(w.right, 1))
            w.win.Rget_accumulate(one, old, w.right, w.at(w.right, 1)).Wait()
            assert old[0] == 2
            with fails_with(MPI.ERR_RMA_RANGE):
                w.win.Flush(w.right)
        assert w.settled().tolist() == [0, 3, *range(2, 8)]


def busy_bystander():
    """On `mpi`, rank 1 computes while a transfer to it is deferred. A request to rank 2 finishes meanwhile."""
    one, old = np.ones(1, "i8"), np.zeros(1, "i8")
    with expose("create", np.full(1, 7)) as w, w.epoch():
        pid = WORLD.allgather(os.getpid())[1]
        if w.rank < 2:
            stop_rank_1(pid)
        if w.rank == 0:
            w.win.Accumulate(one, 1)
            time.sleep(0.05)
            MPI.Request.Waitall([w.win.Rget_accumulate(one, old, 2)])
            assert old[0] == 7
            os.kill(pid, signal.SIGCONT)
            w.win.Flush_all()
        WORLD.Barrier()


def at_exit():
    """The handler is older than the thread that completes requests, so it runs after that has stopped."""
    win, word = Win.Create(np.full(1, 5), comm=WORLD), np.zeros(1, "i8")

    def fetch():
        MPI.Request.Waitall([win.Rget(word, 1 - WORLD.rank)])
        report("fetched:", word[0])
        WORLD.Barrier()

    atexit.register(fetch)
    win.Lock_all()
    fetch()
    word[0] = 0


play(stopped, refused, dead, flush_all, deferred_refusal, busy_bystander, at_exit)
