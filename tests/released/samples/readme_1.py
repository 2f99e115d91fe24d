import numpy as np
from mpi4py import MPI
from osc_rdma import Win

comm = MPI.COMM_WORLD
win = Win.Allocate(8, comm=comm)
win.Fence()
win.Accumulate(np.array([comm.rank + 1.0]), target_rank=0)
win.Fence()
print(comm.rank, np.frombuffer(win.tomemory()))
win.Free()
