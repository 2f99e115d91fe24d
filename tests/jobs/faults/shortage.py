"""Rank 1 runs out of descriptors or of address space, as the argument says, while windows are made."""

import contextlib
import os
import resource
import sys

import numpy as np
from mpi4py import MPI
from support.process import MIB, Usage, status_bytes
from support.reporting import finish
from support.windows import WORLD, expose, fails_with, locked

from osc_rdma import Win


@contextlib.contextmanager
def limited(kind, limit):
    usual = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, usual[1]))
    yield
    resource.setrlimit(kind, usual)


@contextlib.contextmanager
def shortage():
    with contextlib.ExitStack() as stack:
        if WORLD.rank == 1 and sys.argv[1] == "memory":
            stack.enter_context(limited(resource.RLIMIT_AS, status_bytes("VmSize") + 32 * MIB))
        elif WORLD.rank == 1:
            stack.enter_context(limited(resource.RLIMIT_NOFILE, 256))
            with contextlib.suppress(OSError):
                while True:
                    stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


def check_that_windows_work(flavor="allocate"):
    with expose(flavor, np.zeros(1)) as w:
        with w.epoch():
            w.win.Accumulate(np.ones(1), w.right)
        assert w.settled()[0] == 1


# Descriptors are needed by the first window, and by the first that needs the agent; not by each.
if sys.argv[1] == "descriptors":
    with shortage(), fails_with(MPI.ERR_NO_MEM, "rank 1"):
        Win.Allocate(8, comm=WORLD)
    attempts = [(Win.Create, np.zeros(8))]
else:
    attempts = [(Win.Allocate, 128 * MIB), (Win.Allocate_shared, 128 * MIB)]
check_that_windows_work()
for attempt, (create, memory) in enumerate(attempts * 4):
    with shortage(), fails_with(MPI.ERR_NO_MEM, "rank 1"):
        create(memory, comm=WORLD)
    if attempt == 0:  # the other rank may have started its agent, which all windows share
        before = Usage.now()
growth = before.growth()
assert growth.descriptors <= 0, growth
assert growth.mappings < 6, growth
assert growth.resident < 64 * MIB, growth
check_that_windows_work()
# And by the first message to a peer. The checker would hold that back until the flush.
if sys.argv[1] == "descriptors" and "OSC_RDMA_CHECK" not in os.environ:
    with expose("create", np.zeros(1)) as w:
        if w.rank == 1:
            with locked(w.win, 0), shortage(), fails_with(MPI.ERR_NO_MEM, "cannot reach rank 0"):
                w.win.Compare_and_swap(np.ones(1, "i8"), np.zeros(1, "i8"), np.zeros(1, "i8"), 0)
        assert w.settled()[0] == 0
check_that_windows_work("create")
finish()
