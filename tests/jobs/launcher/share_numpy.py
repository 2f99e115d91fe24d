"""Under --share-numpy, peers map ordinary arrays, and those otherwise behave as NumPy's own."""

import _thread
import contextvars
import os
import queue

import numpy as np
from mpi4py import MPI
from support.process import MIB, status_bytes
from support.reporting import finish

comm = MPI.COMM_WORLD
peer = 1 - comm.rank

for length in (1, 1000, MIB):
    local = np.arange(length) + comm.rank
    win = MPI.Win.Create(local, comm=comm)
    assert np.array_equal(np.frombuffer(win.Shared_query(peer)[0], local.dtype), np.arange(length) + peer)
    win.Free()

made = queue.SimpleQueue()
_thread.start_new_thread(lambda: made.put(np.ones(1000)), ())  # as a library's own thread would be
for local in (made.get(), contextvars.Context().run(np.ones, 1000)):
    win = MPI.Win.Create(local, comm=comm)
    assert len(win.Shared_query(peer)[0]) == local.nbytes, "an array of another thread or context is not mapped"
    win.Free()

for length in (10, 5000, MIB):
    np.full(length, 7)
    assert not np.zeros(length).any(), "np.zeros returned used memory"
    grown = np.arange(length)
    grown.resize(3 * length, refcheck=False)
    assert np.array_equal(grown, np.pad(np.arange(length), (0, 2 * length)))

before = status_bytes("VmRSS")
large = np.zeros(512 * MIB, "u1")
assert status_bytes("VmRSS") - before < 32 * MIB, "np.zeros is not lazy"
large[: 256 * MIB] = 1
assert status_bytes("VmRSS") - before > 192 * MIB
del large
assert status_bytes("VmRSS") - before < 96 * MIB, "freed memory was not returned"

arrays = [np.full(length, 5) for length in (3, 100_000)]
if (child := os.fork()) == 0:
    inherited = all((array == 5).all() for array in arrays)
    for array in arrays:
        array[:] = 6
    arrays = [np.full(length, 7) for length in (3, 100_000)]
    os._exit(0 if inherited else 1)
assert os.waitpid(child, 0)[1] == 0, "the child did not see its parent's values"
assert all((array == 5).all() for array in arrays), "the child's writes reached its parent"
finish()
