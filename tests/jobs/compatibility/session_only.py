"""Starts MPI by a session, so that COMM_WORLD and COMM_SELF never exist."""

import sys
import warnings

import mpi4py
import numpy as np

mpi4py.rc.initialize = False
from mpi4py import MPI  # noqa: E402

import osc_rdma  # noqa: E402

if MPI.Get_version() < (4, 0) and MPI.get_vendor() < ("Open MPI", (5,)):
    print("unavailable: this MPI has no sessions")
    sys.exit()
session = MPI.Session.Init(MPI.Info.Create({"thread_level": "MPI_THREAD_MULTIPLE"}))
group = session.Create_group("mpi://WORLD")
comm = MPI.Intracomm.Create_from_group(group, "osc_rdma.test")
other, strided = 1 - comm.rank, MPI.DOUBLE.Create_vector(2, 1, 2).Commit()
Win = osc_rdma.Win
for win in (
    Win.Allocate(32, 8, comm=comm),
    Win.Allocate_shared(32, 8, comm=comm),
    Win.Create(np.zeros(4), 8, comm=comm),
):
    back = np.zeros(4)
    win.Lock_all()
    win.Rput(np.array([1.0, 2.0]), other, (0, 1, strided)).Wait()
    win.Flush(other)
    for _ in range(5000):  # which gives MPI progress
        win.Rget(back, other).Wait()
    win.Unlock_all()
    assert back.tolist() == [1, 0, 2, 0]
    key = Win.Create_keyval()
    win.Set_attr(key, "value")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert Win.fromhandle(win.handle).Get_attr(key) == "value"
    win.Free()
with osc_rdma.GlobalArray(4, comm=comm) as array:
    array.accumulate([0], 1)
    array.sync()
    assert array[0] == 2
drawn = np.array([len(list(osc_rdma.tasks(9, comm)))])
comm.Allreduce(MPI.IN_PLACE, drawn)  # mpi4py's collectives of objects need COMM_SELF
assert drawn[0] == 9
with osc_rdma.direct.Context(comm, allow_allocate=MPI.Query_thread() == MPI.THREAD_MULTIPLE):
    pass
strided.Free()
comm.Free()
group.Free()
session.Finalize()
print(end="session finalized\n")  # in one write
