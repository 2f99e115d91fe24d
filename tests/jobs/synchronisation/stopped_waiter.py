"""Rank 1 is stopped while it waits for a lock. Rank 0 still gets that lock, in every way."""

import os
import signal

import numpy as np
from mpi4py import MPI
from support.process import wait_until_stopped
from support.reporting import finish
from support.windows import expose, keep_progressing, locked

HOST_LOCK_ARRIVALS = 17  # the word of the control block that counts the last ticket that a writer draws

with expose("allocate", np.zeros(1, "i8")) as w:
    value, words = np.zeros(1, "i8"), np.frombuffer(w.win._core.domain.memory.control, "u8")
    if w.rank == 0:
        with locked(w.win, 0):
            waiter = w.comm.sendrecv(None, 1, source=1)
            while not words[HOST_LOCK_ARRIVALS]:
                keep_progressing(0.001)
            os.kill(waiter, signal.SIGSTOP)
            wait_until_stopped(waiter)
        with locked(w.win, 0, MPI.LOCK_SHARED), locked(w.win, 1):
            pass
        with w.epoch():
            pass
        with locked(w.win, 0):
            w.local[0] = 7
        os.kill(waiter, signal.SIGCONT)
    else:
        w.comm.sendrecv(os.getpid(), 0, source=0)
        with locked(w.win, 0):
            w.win.Get(value, 0)
        assert value[0] == 7
finish()
