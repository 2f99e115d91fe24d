"""Rank 1 sends many messages before it ends rank 0's wait. At a message a millisecond, this would never end in time."""

import os
import sys
import time

import numpy as np
from mpi4py import MPI
from support.reporting import finish
from support.windows import WORLD, expose

cpus = sorted(os.sched_getaffinity(0))
if sys.argv[1] == "oversubscribed":  # as creation sees it
    os.sched_setaffinity(0, [min(WORLD.allgather(cpus[0]))])
with expose("allocate", np.zeros(1)) as w:
    os.sched_setaffinity(0, cpus)
    for size, count in [(1, 20_000), (2048, 1_000)] * 4:
        messages = np.zeros((count, size))
        requests = [WORLD.Irecv(message, 1) for message in messages] if w.rank == 0 else []
        WORLD.Barrier()
        if w.rank == 1:
            time.sleep(0.02)  # so that rank 0 has long been idle
            for number, message in enumerate(messages):
                message[:] = number
                WORLD.Send(message, 0)
        w.win.Fence()
        MPI.Request.Waitall(requests)
        assert (messages == np.arange(count)[:, None]).all()
finish()
