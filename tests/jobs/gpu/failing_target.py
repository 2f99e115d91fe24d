"""Rank 1's GPU fails while its agent serves a put. Rank 0 must not take the put for done."""

import numpy as np
from mpi4py import MPI
from support.gpu import Tensor, stand_in, use_device
from support.reporting import finish
from support.windows import fails_with

import osc_rdma
from osc_rdma._system.errors import PEER_LOST

comm = MPI.COMM_WORLD
use_device(0)
win = osc_rdma.Win.Create(Tensor(np.zeros(4), "async"), comm=comm)
win.Lock_all(MPI.MODE_NOCHECK)
stand_in("fail", 700 * comm.rank)
comm.Barrier()
if comm.rank == 0:
    with fails_with(PEER_LOST, "rank 1 .* CUDA_ERROR_ILLEGAL_ADDRESS"):
        win.Put(Tensor(np.ones(4)), 1)
        win.Flush(1)
else:
    with fails_with(MPI.ERR_OTHER, "CUDA_ERROR_ILLEGAL_ADDRESS"):
        win.Sync()
comm.Barrier()
finish()
