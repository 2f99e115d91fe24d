"""Rank 1 is killed with a lock held, while rank 0 waits for it in the call that the argument names."""

import os
import signal
import sys

import numpy as np
from mpi4py import MPI
from support.reporting import report
from support.windows import expose

with expose("allocate", np.zeros(1)) as w:
    if w.rank == 1:
        w.win.Lock(0)
        report("dying")
        w.comm.ssend(None, 0)
        os.kill(os.getpid(), signal.SIGKILL)
    w.comm.recv(source=1)
    try:
        w.win.Lock(0) if sys.argv[1] == "Lock" else w.win.Fence()
        report("returned")
    except MPI.Exception as error:
        right = error.Get_error_class() in (MPI.ERR_PROC_ABORTED, MPI.ERR_OTHER)
        report("raised:", f"{'right' if right else 'wrong'} class: {error}")
    w.comm.Abort(3)
