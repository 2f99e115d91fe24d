import numpy as np
from mpi4py import MPI

import osc_rdma

comm = MPI.COMM_WORLD
inbox = np.zeros(4)
win = osc_rdma.Win.Create(inbox, comm=comm)
win.Set_num_notify(1)
win.Lock_all()
win.Put_notify(np.ones(4), (comm.rank + 1) % comm.size)
win.Wait_notify()
assert inbox.all()
win.Unlock_all()
win.Free()
