"""Rank 1 serves requests from inside the MPI while it waits there, and leaves none unserved when it goes to sleep."""

import ctypes
import os
import signal

import numpy as np
from mpi4py import MPI
from support.reporting import finish
from support.windows import WORLD, expose

from osc_rdma._system import progress_hook

polls, is_retired = [], []
hook = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: polls.append(None) or len(is_retired))
progress_hook.install(ctypes.cast(hook, ctypes.c_void_p).value, lambda: is_retired.append(None))
for _ in range(100):
    WORLD.Iprobe(WORLD.rank, 1)
vendor, version = MPI.get_vendor()
assert bool(polls) == (vendor == "Open MPI" or (vendor == "MPICH" and version >= (4, 3)))

pid, one, old, count = WORLD.bcast(os.getpid(), 1), np.ones(1, "i8"), np.zeros(1, "i8"), 0
alarm_reader, alarm_writer = os.pipe2(os.O_NONBLOCK)
os.set_blocking(alarm_reader, True)
signal.signal(signal.SIGUSR1, lambda *details: None)
signal.set_wakeup_fd(alarm_writer)

with expose("create", np.zeros(1, "i8")) as w, w.epoch():
    for _ in range(10):
        if WORLD.rank == 1:
            WORLD.Recv(None, 0)
            os.read(alarm_reader, 1)
            continue
        for end_wait in (lambda: WORLD.Send(None, 1), lambda: os.kill(pid, signal.SIGUSR1)):
            for _ in range(500):
                w.win.Fetch_and_op(one, old, 1)
                w.win.Flush(1)
                assert old[0] == count
                count += 1
            end_wait()
finish()
MPI.Finalize()  # while the hook in Python can still run
