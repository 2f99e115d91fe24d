"""Windows of every flavor behind one shape, and the epochs and checks that most tests need.

No context manager here cleans up after an exception: Unlock or Free could then hang and hide it.
"""

import contextlib
import functools
import re
import time
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

import osc_rdma
from osc_rdma import Win

WORLD = MPI.COMM_WORLD
MAIN_FLAVORS = ("allocate", "create", "dynamic")
FLAVORS = (*MAIN_FLAVORS, "shared", "create-shareable", "dynamic-shareable")
EPOCHS = ("fence", "pscw", "lock", "lock_all")


@functools.cache
def host_comm():
    """Collective at the first call: the ranks that can share memory with this one."""
    return WORLD.Split_type(MPI.COMM_TYPE_SHARED)


def hints_of(win):
    info = win.Get_info()
    hints = dict(info.items())
    info.Free()
    return hints


def transports_of(win):
    return set(hints_of(win)["osc_rdma_transports"].split(","))


@contextlib.contextmanager
def hinted(**hints):
    info = MPI.Info.Create(hints)
    yield info
    info.Free()


@contextlib.contextmanager
def group_of(comm, ranks):
    whole = comm.Get_group()
    group = whole.Incl(sorted(set(ranks)))
    whole.Free()
    yield group
    group.free()


@contextlib.contextmanager
def locked(win, target, lock_type=MPI.LOCK_EXCLUSIVE):
    win.Lock(target, lock_type)
    yield
    win.Unlock(target)


@contextlib.contextmanager
def fails_with(error_class, message=""):
    """Require an MPI.Exception of this class, whose text matches the regular expression."""
    try:
        yield
    except MPI.Exception as error:
        found, text = error.Get_error_class(), str(error)
    else:
        raise AssertionError(f"nothing was raised instead of: {MPI.Get_error_string(error_class)}")
    assert found == error_class, f"{text!r} was raised instead of: {MPI.Get_error_string(error_class)}"
    assert re.search(message, text), f"{text!r} does not match {message!r}"


def noise(size, *seed):
    """Random bytes, none of them zero."""
    return np.random.default_rng(seed).integers(1, 256, size, "u1")


def keep_progressing(seconds):
    """Let time pass, in which peers could do something wrong, and serve those that depend on MPI's progress."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        WORLD.Iprobe()
        time.sleep(0.0005)


@dataclass
class Exposed:
    """A window with byte displacements, in which rank r's memory begins at `starts[r]`."""

    win: Win
    comm: MPI.Intracomm
    local: np.ndarray
    starts: list[int]
    transports: set[str]  # of all ranks, so that all take the same decisions from it

    @property
    def rank(self):
        return self.comm.rank

    @property
    def size(self):
        return self.comm.size

    @property
    def left(self):
        return (self.rank - 1) % self.size

    @property
    def right(self):
        return (self.rank + 1) % self.size

    @property
    def slow(self):
        """Whether a round trip may take milliseconds."""
        return bool(self.transports & {"mpi", "strict"})

    def scaled(self, usual, slow):
        return slow if self.slow else usual

    def at(self, rank, index=0):
        """The displacement of an element of that rank's array."""
        return self.starts[rank] + index * self.local.itemsize

    @contextlib.contextmanager
    def epoch(self, kind="lock_all"):
        """Collective: an epoch in which every rank may access every rank."""
        win = self.win
        if kind == "fence":
            win.Fence(MPI.MODE_NOPRECEDE)
            yield
            win.Fence(MPI.MODE_NOSUCCEED)
        elif kind == "pscw":
            with group_of(self.comm, range(self.size)) as everyone:
                win.Post(everyone)
                win.Start(everyone)
            yield
            win.Complete()
            win.Wait()
        elif kind == "lock":
            for target in range(self.size):
                win.Lock(target, MPI.LOCK_SHARED)
            yield
            for target in range(self.size):
                win.Unlock(target)
        else:
            win.Lock_all()
            yield
            win.Unlock_all()

    def settled(self):
        """Collective: a copy of this rank's memory, once all ranks have closed their epochs."""
        self.comm.Barrier()
        with locked(self.win, self.rank, MPI.LOCK_SHARED):
            values = self.local.copy()
        self.comm.Barrier()
        return values


def _create(flavor, initial, comm, info):
    if flavor in ("allocate", "shared"):
        allocate = Win.Allocate if flavor == "allocate" else Win.Allocate_shared
        win = allocate(initial.nbytes, 1, info, comm)
        local = np.frombuffer(win.tomemory(), initial.dtype, initial.size)
        with locked(win, comm.rank):
            local[:] = initial
        return win, local, 0
    local = (osc_rdma.zeros if flavor.endswith("shareable") else np.zeros)(initial.shape, initial.dtype)
    local[:] = initial
    if flavor.startswith("create"):
        return Win.Create(local, 1, info, comm), local, 0
    win = Win.Create_dynamic(info, comm)
    win.Attach(local)
    return win, local, MPI.Get_address(local)


def describe(win, local, start=0, comm=WORLD):
    """Collective: wrap a window that the test made itself."""
    starts, transports = zip(*comm.allgather((start, transports_of(win))), strict=True)
    return Exposed(win, comm, local, list(starts), set().union(*transports))


@contextlib.contextmanager
def expose(flavor, initial, comm=None, info=MPI.INFO_NULL):
    """Collective: a window of this flavor, whose memory begins as a copy of the flat array `initial`."""
    if comm is None:
        comm = host_comm() if flavor == "shared" else WORLD
    win, local, start = _create(flavor, initial, comm, info)
    yield describe(win, local, start, comm)
    if flavor.startswith("dynamic"):
        comm.Barrier()
        win.Detach(local)
    win.Free()


@contextlib.contextmanager
def dynamic_over(pool):
    """Collective: a dynamic window with nothing attached yet, whose regions will be parts of `pool`."""
    win = Win.Create_dynamic(comm=WORLD)
    yield describe(win, pool, MPI.Get_address(pool))
    win.Free()
