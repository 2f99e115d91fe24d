"""A forked worker loads a batch, which goes through pinned memory to a neighbour's GPU. No window is freed."""

import multiprocessing
import threading

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.gpu import Tensor, use_device
from support.reporting import finish

import osc_rdma

comm = MPI.COMM_WORLD
use_device(comm.rank)
assert MPI.Query_thread() < MPI.THREAD_MULTIPLE
memory = Tensor(np.zeros(200_000), "async" if comm.rank else "expandable")
win = osc_rdma.Win.Create(memory, 8, comm=comm)
assert threading.active_count() == 1

with osc_rdma.Store.from_local([np.full(50_000, comm.rank + 1.0)]) as store:
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(store[comm.size - 1 - comm.rank]))
    worker.start()
    pinned = Tensor(ours.recv(), "pinned")
    worker.join()

batch = Tensor(np.zeros(50_000))
batch.copy_from(pinned)
win.Fence()
for rank in range(comm.size):
    win.Put(batch, rank, 50_000 * comm.rank)
win.Fence()
assert_array_equal(memory.get(), np.repeat([3, 2, 1, 0], 50_000))
finish()
