"""Ranks 1 and 3 lock each other and themselves while ranks 0 and 2, the first of their hosts, are stopped."""

import os
import signal

import numpy as np
from mpi4py import MPI
from support.process import wait_until_stopped
from support.reporting import finish
from support.windows import WORLD, expose, locked

ROUNDS = 10
active = WORLD.Split(WORLD.rank % 2)
with expose("create", np.zeros(1, "i8")) as w:
    value = np.zeros(1, "i8")
    pids = WORLD.allgather(os.getpid())
    if w.rank % 2 == 0:
        WORLD.recv(source=w.rank + 1)
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        WORLD.send(None, w.rank - 1)
        wait_until_stopped(pids[w.rank - 1])
        active.Barrier()
        for target in (1, 3) * ROUNDS:
            with locked(w.win, target):
                w.win.Get(value, target)
                w.win.Flush(target)
                w.win.Put(value + 1, target)
            with locked(w.win, target, MPI.LOCK_SHARED):
                pass
        active.Barrier()
        os.kill(pids[w.rank - 1], signal.SIGCONT)
    assert w.settled()[0] == 2 * ROUNDS * (w.rank % 2)
finish()
