"""Programs that work on native windows, and that use MPI in ways that most don't."""

import contextlib
import os
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI
from support.process import MIB
from support.reporting import report
from support.scenarios import play
from support.windows import FLAVORS, WORLD, expose, fails_with

import osc_rdma
from osc_rdma import Win
from osc_rdma._transports.tcp import lanes


def exchange(comm, flavor):
    with expose(flavor, np.zeros(40_000), comm) as w:
        with w.epoch():
            w.win.Accumulate(np.ones(1), w.right, w.at(w.right))
            w.win.Put(np.ones(30_000), w.right, w.at(w.right, 1))
        assert w.settled().sum() == 30_001


def spare_communicators():
    made = []
    with contextlib.suppress(MPI.Exception):
        while len(made) < 3000:
            made.append(MPI.COMM_SELF.Dup())
    for comm in made:
        comm.Free()
    return len(made)


def leak_communicators():
    before, leaked = spare_communicators(), 0
    for windows, most_kept in ((1, 0), (3, 8)):
        for _ in range(30):
            host = WORLD.Split_type(MPI.COMM_TYPE_SHARED)
            leaked += 1
            for _ in range(windows):
                Win.Allocate_shared(8, comm=host).Free()
        assert before - spare_communicators() <= leaked + most_kept


def forget_in_different_orders():
    """Rank 1 has more communicators, so it drops private copies that rank 0 keeps."""
    shared = [WORLD.Dup() for _ in range(3)]
    own = [MPI.COMM_SELF.Dup() for _ in range(10 * WORLD.rank)]
    for flavor in FLAVORS[:4]:
        for comm in shared + own:
            exchange(comm, flavor)
            exchange(comm, flavor)


def replace_pickle():
    def refuse(*arguments):
        raise AssertionError("the program's own pickle was used")

    MPI.pickle.__init__(refuse, refuse)
    for win in (
        Win.Allocate(32 * MIB, comm=WORLD),
        Win.Allocate_shared(8, comm=WORLD),
        Win.Create(bytearray(8), comm=WORLD),
    ):
        win.Set_num_notify(1)
        win.Free()
    with fails_with(MPI.ERR_SIZE, "-1"):
        Win.Allocate(-WORLD.rank, comm=WORLD)
    with osc_rdma.GlobalArray.from_local(np.ones(1 + WORLD.rank)) as array:
        assert array[:].sum() == 3
    assert len(list(osc_rdma.tasks(0))) == 0
    with osc_rdma.direct.Context(allow_allocate=True) as context:
        context.free(context.allocate(1 - WORLD.rank, 8))


def meet(other, is_worker):
    both = other.Merge(is_worker)
    for flavor in FLAVORS[:3]:
        exchange(both, flavor)
    if sys.argv[2] == "freed":
        both.Free()
    other.Disconnect()


def worker(ending):
    meet(MPI.Comm.Get_parent(), True)


def spawn_workers(ending):
    """Of communicators that are never freed, the last 8 are kept ready."""
    for number in range(3 if ending == "freed" else 10):
        try:
            other = MPI.COMM_SELF.Spawn(sys.executable, ["-m", "mpi4py", __file__, "worker", ending], 1)
        except MPI.Exception as error:
            return report("unavailable:", f"the MPI cannot spawn: {error}")
        meet(other, False)
        if number == (0 if ending == "freed" else 7):
            before = held()
    while any(now > then for now, then in zip(held(), before, strict=True)):  # the agent may lag behind
        time.sleep(0.01)


def held():
    """The mappings of osc_rdma's files, the descriptors of pipes, and the connections of `tcp`."""
    time.sleep(0.1)
    mappings = Path("/proc/self/maps").read_text().count("memfd:osc_rdma")
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return mappings, sum("pipe:" in link for link in links), len(lanes._all)


play(leak_communicators, forget_in_different_orders, replace_pickle, spawn_workers, worker)
