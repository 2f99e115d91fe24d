import numpy as np
from mpi4py import MPI

import osc_rdma

comm = MPI.COMM_WORLD
with osc_rdma.GlobalArray((8, 3), np.int64, comm) as a:
    a.local[:] = np.arange(24).reshape(8, 3)[a.local_slice]
    a.sync()
    assert a[[7, 0, -1], 1].tolist() == [22, 1, 22]
    a.sync()
    a.accumulate([0, 0, 5], 1)
    a.sync()
    assert a[0, 0] == 2 * comm.size
