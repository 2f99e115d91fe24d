"""Rank 1 stops while it holds a lock. Rank 0's wait can be interrupted, and ends once rank 1 continues."""

import os
import signal
import threading

import numpy as np
from support.interrupt import assert_interruptible
from support.process import wait_until_stopped
from support.reporting import finish
from support.windows import expose, locked

with expose("allocate", np.zeros(1, "i8")) as w:
    value = np.array([9 * w.rank])
    if w.rank == 1:
        with locked(w.win, 0):
            w.comm.ssend(os.getpid(), 0)
            os.kill(os.getpid(), signal.SIGSTOP)
            w.win.Put(value, 0)
    else:
        holder = w.comm.recv(source=1)
        wait_until_stopped(holder)
        assert_interruptible(w.win.Lock, 0)
        threading.Timer(1, os.kill, (holder, signal.SIGCONT)).start()
        with locked(w.win, 0):
            w.win.Get(value, 0)
    assert value[0] == 9
finish()
