"""Rank 1 serves requests from inside the MPI while it waits there, and leaves none unserved when it goes to sleep."""

import os
import signal

import numpy as np
from mpi4py import MPI
from support.reporting import finish
from support.windows import WORLD, expose

from osc_rdma import Win
from osc_rdma._transports.messages import agent

pid, one, old, count = WORLD.bcast(os.getpid(), 1), np.ones(1, "i8"), np.zeros(1, "i8"), 0
alarm_reader, alarm_writer = os.pipe2(os.O_NONBLOCK)
os.set_blocking(alarm_reader, True)
signal.signal(signal.SIGUSR1, lambda *details: None)
signal.set_wakeup_fd(alarm_writer)

with expose("create", np.zeros(1, "i8")) as w, w.epoch():
    for _ in range(10):
        WORLD.Barrier()  # or two signals might arrive as one
        if WORLD.rank == 1:
            WORLD.recv(source=0)
            os.read(alarm_reader, 1)
            continue
        for end_wait in (lambda: WORLD.send(None, 1), lambda: os.kill(pid, signal.SIGUSR1)):
            for _ in range(500):
                w.win.Fetch_and_op(one, old, 1)
                w.win.Flush(1)
                assert old[0] == count
                count += 1
            end_wait()

vendor, version = MPI.get_vendor()
if WORLD.rank == 1:
    assert bool(agent.count_runs_in_mpi()) == (vendor == "Open MPI" or (vendor == "MPICH" and version >= (4, 3)))
Win.Create(one, comm=WORLD)
finish()
MPI.Finalize()  # which must end, though a window is left
