"""Rank 1 serves requests from inside the MPI while it waits there, and leaves none unserved when it goes to sleep."""

import itertools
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

vendor, version = MPI.get_vendor()
is_own_abi = MPI._sizeof(MPI.Comm) == 4  # the library of the standard's ABI exports no hook
has_hook = vendor == "Open MPI" or (vendor == "MPICH" and version >= (4, 3) and is_own_abi)

with expose("create", np.zeros(1, "i8")) as w, w.epoch():
    for rounds in itertools.count():
        # On a loaded host the agent may serve whole rounds alone. A hook that never serves meets the time limit.
        # The agreement also keeps two signals from arriving as one.
        if WORLD.allreduce(
            rounds >= 10 and (WORLD.rank != 1 or not has_hook or agent.count_runs_in_mpi() > 0), MPI.LAND
        ):
            break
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

assert has_hook or not agent.count_runs_in_mpi()
Win.Create(one, comm=WORLD)
finish()
MPI.Finalize()  # which must end, though a window is left
