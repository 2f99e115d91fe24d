import numpy as np
from mpi4py import MPI

import osc_rdma

win = osc_rdma.Win.Allocate(8, comm=MPI.COMM_WORLD)
win.Lock(0)
win.Put(np.ones(1), 0)
win.Unlock(0)
print(win.stats())  # {'shm': {'operations': 1, 'bytes': 8, 'waits': 0}}
win.Free()
