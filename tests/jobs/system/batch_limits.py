"""Windows under the limits of a batch system."""

import os
import resource
import tempfile

import numpy as np
from mpi4py import MPI
from support.process import MIB, status_bytes
from support.scenarios import play
from support.windows import FLAVORS, WORLD, expose, fails_with, host_comm

from osc_rdma import Win


def limit(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def use(win):
    win.Fence()
    win.Put(b"x", (WORLD.rank + 1) % WORLD.size, len(win.tomemory()) - 1)
    win.Fence()
    assert win.tomemory()[-1] == ord("x")
    return win


def address_space():
    host_comm()
    limit(resource.RLIMIT_AS, status_bytes("VmSize") + 48 * MIB)
    for flavor in FLAVORS:
        with expose(flavor, np.zeros(1)) as w:
            with w.epoch():
                for target in range(w.size):
                    w.win.Accumulate(np.ones(1), target, w.at(target))
            assert w.settled()[0] == w.size
    # Windows that are gone cost nothing. For the largest, there is no room to map the neighbours.
    limit(resource.RLIMIT_AS, status_bytes("VmSize") + 2 * 130 * MIB + 16 * MIB)
    for size in range(10, 131, 12):
        use(Win.Allocate(size * MIB, comm=WORLD)).Free()
    for create in (Win.Allocate, Win.Allocate_shared):
        with fails_with(MPI.ERR_NO_MEM, r"address space \(ulimit -v"):
            create(300 * MIB, comm=WORLD)


def file_size():
    limit(resource.RLIMIT_FSIZE, 40 * MIB)
    live = [use(Win.Allocate(size, comm=WORLD)) for size in [33 * MIB] * 4 + [MIB] * 100]
    live += [use(Win.Allocate_shared(12 * MIB, comm=WORLD)) for _ in range(4)]
    live.append(use(Win.Create(bytearray(8), comm=WORLD)))
    for create in (Win.Allocate, Win.Allocate_shared):
        with fails_with(MPI.ERR_NO_MEM, rf"file size \(ulimit -f.* is {40 * MIB} bytes"):
            create(41 * MIB, comm=WORLD)
    for win in live:
        win.Free()


def cgroup(total, folder):
    total = int(total)
    use(Win.Allocate_shared(total * 95 // 100 // WORLD.size, comm=WORLD)).Free()
    for create in (Win.Allocate, Win.Allocate_shared):
        with fails_with(MPI.ERR_NO_MEM, rf"cgroup's limit .* is {total} bytes"):
            create(total * 6 // 10, comm=WORLD)
    with tempfile.TemporaryFile(dir=folder) as cached:
        for _ in range(total // 4 // MIB):
            cached.write(bytes(MIB))
        cached.flush()
        os.fsync(cached.fileno())
        for _ in range(3):  # which makes it active
            for offset in range(0, total // 4, MIB):
                os.pread(cached.fileno(), MIB, offset)
        WORLD.Barrier()
        use(Win.Allocate(total * 28 // 100, comm=WORLD)).Free()


play(address_space, file_size, cgroup)
