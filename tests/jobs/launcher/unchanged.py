"""A program written for mpi4py alone, which finds our class behind every name of MPI.Win."""

import pickle
import sys

import numpy as np
from mpi4py import MPI
from mpi4py.MPI import Win
from support.reporting import finish

comm = MPI.COMM_WORLD
peer, starred = 1 - comm.rank, {}
exec("from mpi4py.MPI import *", starred)
named = sys.modules["osc_rdma"].Win
assert Win is MPI.Win is starred["Win"]
assert issubclass(Win, named)
assert issubclass(named, Win)
assert type(pickle.loads(pickle.dumps(Win()))) is Win
assert isinstance(MPI.WIN_NULL, MPI.Win)
assert MPI.Win() == MPI.WIN_NULL

memory = MPI.Alloc_mem(64)
assert isinstance(memory, MPI.buffer)
local = np.frombuffer(memory, "i8")
local[:] = comm.rank
win = MPI.Win.Create(memory, 8, comm=comm)
assert type(win) is MPI.Win
assert Win.Put.__objclass__ is Win, "an inherited method is called more slowly"
assert win != MPI.WIN_NULL
win.Fence()
assert np.frombuffer(win.Shared_query(peer)[0], "i8").tolist() == [peer] * 8, "Alloc_mem's memory is not mapped"
win.Fence()
win.Put(np.array([7]), peer, 2)
win.Fence()
assert local[2] == 7
MPI.Win.Free(win)
assert win == MPI.WIN_NULL
MPI.Free_mem(memory)
finish()
