"""Rank 0 calls Finalize while a thread of osc_rdma, which the argument names, still has work."""

import contextlib
import signal
import sys
import threading
import time

import numpy as np
from mpi4py import MPI
from support.reporting import report
from support.windows import WORLD

from osc_rdma import Win, direct

if sys.argv[1] == "ticket":
    win = Win.Create(np.zeros(1), comm=WORLD)
    if WORLD.rank == 1:
        win.Lock(1)
        WORLD.Barrier()
        time.sleep(1)
        threading.Timer(0.3, win.Unlock, [1]).start()
    else:
        WORLD.Barrier()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with contextlib.suppress(KeyboardInterrupt):
            win.Lock(1, MPI.LOCK_SHARED)
else:
    context = direct.Context()
    exposure = context.expose(np.zeros(1))
    descriptors = WORLD.allgather(exposure.descriptor)
    if WORLD.rank == 0:
        context.put_async(descriptors[1], np.ones(1), on_done=lambda transfer: time.sleep(0.6))
MPI.Finalize()
if sys.argv[1] == "ticket":
    time.sleep(0.8)  # it is passed on meanwhile
report("threads left:", [thread.name for thread in threading.enumerate() if thread.name.startswith("osc_rdma")])
