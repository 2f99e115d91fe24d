"""Imports osc_rdma first, and only then configures, initialises and finalises MPI."""

import mpi4py
import numpy as np
from support.reporting import finish

import osc_rdma

mpi4py.rc(initialize=False, finalize=False)

from mpi4py import MPI  # noqa: E402

Win = osc_rdma.Win
assert not MPI.Is_initialized()
MPI.Init()
comm, local, one = MPI.COMM_WORLD, np.zeros(1), np.ones(1)
win = Win.Create(local, comm=comm)
win.Fence()
win.Accumulate(one, 1 - comm.rank)
win.Fence()
assert local[0] == 1
win.Free()
finish()
MPI.Finalize()
