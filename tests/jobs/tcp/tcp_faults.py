"""Connections break, and peers die, stop or run out of descriptors. A window with a lost rank can't be freed."""

import contextlib
import os
import resource
import signal
import threading
import time

import numpy as np
from mpi4py import MPI
from support import network
from support.process import MIB, wait_until_stopped
from support.reporting import abort, report
from support.scenarios import play
from support.windows import WORLD, expose, fails_with, locked

from osc_rdma import Win
from osc_rdma._system.errors import PEER_LOST


def reset():
    """The connection breaks inside the eleventh accumulate, after the first ten were applied."""
    local, ones = np.zeros(100, "i8"), np.ones(100, "i8")
    win = Win.Create(local, comm=WORLD)
    if WORLD.rank == 0:
        wires = network.tap(1)
        win.Lock(1, MPI.LOCK_SHARED)
        before = len(wires[0].sent)
        win.Accumulate(ones, 1)
        win.Flush(1)
        wires[0].pass_only(9 * (len(wires[0].sent) - before) + ones.nbytes // 2, then_break=True)
        with fails_with(PEER_LOST, "rank 1"):
            for _ in range(20):
                win.Accumulate(ones, 1)
            win.Flush(1)
        with fails_with(PEER_LOST, "rank 1"):
            win.Accumulate(ones, 1)
            win.Flush(1)
        assert len(wires) == 1
    else:
        with fails_with(PEER_LOST, "rank 0"):  # although its own connection to rank 0 is sound
            win.Fence()
    WORLD.Barrier()
    assert (local == local[0]).all()
    assert WORLD.rank == 0 or 1 <= local[0] <= 10


def death(call):
    """Rank 1 leaves a child behind, which holds its line to the launcher open."""
    network.pretend_hosts(1)
    large = np.ones(MIB)
    win = Win.Create(0 * large, comm=WORLD)
    if WORLD.rank == 1:
        win.Lock(0)
        if not (child := os.fork()):
            time.sleep(network.PATIENCE)
            os._exit(0)
        WORLD.ssend(child, 0)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    child = WORLD.recv(source=1)
    began = time.monotonic()
    with fails_with(PEER_LOST, "rank 1"):
        if call == "Flush":
            win.Lock(1, MPI.LOCK_SHARED)
            while True:
                win.Put(np.ones(1), 1)
                win.Flush(1)
        if call == "Put":  # large enough to be spliced, in a program that dies of SIGPIPE
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            win.Lock(1, MPI.LOCK_SHARED)
            win.Put(large, 1)
            win.Flush(1)
            time.sleep(0.5)
            win.Put(large, 1)
            win.Flush(1)
        win.Lock(0) if call == "Lock" else win.Fence()
    report("raised after:", time.monotonic() - began)
    os.kill(child, signal.SIGKILL)
    abort()


def stopped():
    """Rank 2 stops. Rank 0 fills the buffers of a connection to it, and rank 1 dials it for the first time."""
    seconds = 2.5 * float(os.environ["OSC_RDMA_TIMEOUT"])
    data = np.arange(8 * MIB)
    with expose("create", np.zeros(data.size if WORLD.rank == 2 else 0, "i8")) as w:
        if w.rank == 0:
            w.win.Lock(2, MPI.LOCK_SHARED)
            w.win.Put(data[:MIB], 2)
            w.win.Flush(2)
        pid = WORLD.allgather(os.getpid())[2]
        if w.rank == 2:
            for rank in (0, 1):
                WORLD.recv(source=rank)
            os.kill(pid, signal.SIGSTOP)
        else:
            WORLD.send(None, 2)
            wait_until_stopped(pid)
            began = time.monotonic()
            if w.rank == 0:
                threading.Timer(seconds, os.kill, (pid, signal.SIGCONT)).start()
                w.win.Put(data, 2)
            else:
                w.win.Lock(2, MPI.LOCK_SHARED)
            w.win.Unlock(2)
            assert time.monotonic() - began > seconds / 2
        WORLD.Barrier()
        assert np.array_equal(w.local, data[: w.local.size])


@contextlib.contextmanager
def no_descriptors(but=0):
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, usual[1]))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for descriptor in taken[:but]:
        os.close(descriptor)
    yield
    for descriptor in taken[but:]:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def descriptors():
    """First the origin has none, then the target; then all is well again."""
    with expose("create", np.zeros(1)) as w:
        for short in range(2):
            with no_descriptors() if w.rank == short else contextlib.nullcontext():
                WORLD.Barrier()
                for _ in range(2 * (w.rank == 0)):
                    with fails_with(MPI.ERR_NO_MEM, "rank 1.*many open files"):
                        w.win.Lock(1, MPI.LOCK_SHARED)
                WORLD.Barrier()
        WORLD.Barrier()
        with locked(w.win, w.right):
            w.win.Put(np.ones(1), w.right)
        assert w.settled()[0] == 1


def hoarders():
    """Silent callers hold the target's last descriptors."""
    with expose("create", np.zeros(1)) as w:
        with no_descriptors(but=8) if w.rank == 1 else contextlib.ExitStack() as stack:
            WORLD.Barrier()
            if w.rank == 0:
                for _ in range(20):
                    stack.enter_context(network.call(network.contacts()[1]))
                with locked(w.win, 1):
                    w.win.Put(np.ones(1), 1)
            WORLD.Barrier()
        assert w.settled()[0] == w.rank


play(reset, death, stopped, descriptors, hoarders)
