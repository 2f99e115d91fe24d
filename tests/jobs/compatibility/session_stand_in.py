"""Uses attributes, an error handler and derived datatypes in a program that has no predefined communicator."""

import mpi4py
import numpy as np
from support.reporting import FINISHED

mpi4py.rc.initialize = False

from mpi4py import MPI  # noqa: E402

from osc_rdma import Win  # noqa: E402

session = MPI.Session.Init()
group = session.Create_group("mpi://WORLD")
comm = MPI.Intracomm.Create_from_group(group, "osc_rdma.tests")
win = Win.Allocate(24, 8, comm=comm)
if comm.rank == 0:  # alone: the others must not be needed
    keyval = Win.Create_keyval()
    win.Set_attr(keyval, "value")
    assert win.Get_attr(keyval) == "value"
    assert win.Get_errhandler() == MPI.ERRORS_RETURN
ends = MPI.DOUBLE.Create_vector(2, 1, 2).Commit()
win.Fence()
win.Put(np.array([1.0, 2.0]), 1 - comm.rank, (0, 1, ends))
win.Fence()
assert np.frombuffer(win.tomemory()).tolist() == [1, 0, 2]
for each in (win, ends, comm, group):
    each.Free()
session.Finalize()
print(FINISHED, flush=True)
