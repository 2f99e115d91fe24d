"""What a large GlobalArray holds in temporaries, and saves that fail."""

import contextlib
import os
import resource
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI
from support.process import MIB, status_bytes
from support.scenarios import play
from support.windows import WORLD, fails_with

from osc_rdma import GlobalArray, Store


def bounded():
    """The limit is on private memory, so it counts what compiled code and the transports hold too."""
    rows = 8 * MIB
    with GlobalArray((rows, 2), int) as a, GlobalArray(a.shape, "i4", grid=(1, 0)) as other:
        mask, picks, out = np.ones(a.shape, bool), np.arange(rows, dtype="i4")[::-1], np.zeros(a.shape, int)
        a[:, 0], a[[0, -1]], other[0] = 0, 0, 0  # connections and threads
        WORLD.Barrier()
        resource.setrlimit(resource.RLIMIT_DATA, (status_bytes("VmData") + 64 * MIB,) * 2)
        tracemalloc.start()
        if WORLD.rank == 0:
            a[...] = other
            a.accumulate(..., other)
            a[:] = 7
            a[mask] = 6
            a[:, 0] = 1
            a.accumulate(np.s_[::-1, 1], picks)
            a.accumulate_async(picks, [0, 1]).wait()
            a.take(..., out=out[::-1])
            assert (np.sum(a), np.max(a), np.take(a, 0)) == (out.sum(), 7 + rows - 1, 1)
            with a.batch():
                for start in range(0, rows, 2048):
                    a.accumulate(np.s_[start : start + 2048], 0)
            assert tracemalloc.get_traced_memory()[1] < 64 * MIB
            assert out[[0, -1]].tolist() == [[1, 7 + rows - 1], [1, 7]]
            assert out.sum() == 8 * rows + rows * (rows - 1) // 2


def freed_under_a_thread(kind):
    """That is the program's mistake, which must get an error and not a crash."""
    part, whole = np.ones((4, MIB), "i8"), np.ones((4 * WORLD.size, MIB), "i8")
    for _ in range(5):
        data = (Store if kind == "store" else GlobalArray).from_local(part)
        ids, begun = np.arange(len(data)), threading.Event()

        def use(data=data, ids=ids, begun=begun):
            with contextlib.suppress(MPI.Exception):  # of any class: the owner may have been quicker to free
                while True:
                    begun.set()
                    data.accumulate(..., whole) if kind == "accumulate" else data.take(ids if kind == "store" else ...)

        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(use)
            begun.wait()
            data.free()
            outcome.result()


def save_fails(path):
    with GlobalArray(MIB, int) as a:
        if WORLD.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (7 * MIB, resource.RLIM_INFINITY))
        with fails_with(MPI.ERR_NO_SPACE, "cannot save .*ulimit -f"):
            a.save(path)


def save_is_killed(path):
    """When this rank's values are written, and the other's may not be."""
    os.fsync = lambda fd: os.kill(os.getpid(), signal.SIGKILL)
    GlobalArray(MIB, int).save(path)


play(bounded, freed_under_a_thread, save_fails, save_is_killed)
