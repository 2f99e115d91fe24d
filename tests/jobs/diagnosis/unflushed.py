"""Under --check, operations that are held back take bounded memory, and arrive even if their origin never flushes."""

import numpy as np
from mpi4py import MPI
from support.process import MIB, status_bytes
from support.reporting import finish

comm = MPI.COMM_WORLD
win = MPI.Win.Allocate(4 * MIB, comm=comm)
one, ones, turns = np.ones(1, "i8"), np.ones(MIB // 8, "i8"), 600_000
win.Lock_all()
before = status_bytes("VmRSS")
if comm.rank == 0:
    for _ in range(turns):
        win.Accumulate(one, 1)
    for _ in range(600):
        win.Accumulate(ones, 1, MIB)
    assert status_bytes("VmRSS") - before < 200 * MIB
    win.Accumulate(one, 1)
else:
    total = np.zeros(1, "i8")
    while total[0] <= turns:
        win.Fetch_and_op(one, total, 1, 0, MPI.NO_OP)
        win.Flush(1)
comm.Barrier()
win.Unlock_all()
win.Free()
finish()
