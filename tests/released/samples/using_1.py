import numpy as np
from mpi4py import MPI

import osc_rdma

comm = MPI.COMM_WORLD
counter = osc_rdma.zeros(1, np.int64)
win = osc_rdma.Win.Create(counter, counter.itemsize, comm=comm)
ticket = np.empty(1, np.int64)
win.Lock(0, MPI.LOCK_SHARED)
win.Fetch_and_op(np.ones(1, np.int64), ticket, 0)
win.Unlock(0)
assert sorted(comm.allgather(ticket[0])) == list(range(comm.size))
win.Free()
