"""Reports the ports that the first window opens, or why it is refused. An argument puts each rank on its own host."""

import sys

import numpy as np
from mpi4py import MPI
from support import network
from support.reporting import finish, report
from support.windows import WORLD, expose

if sys.argv[1:]:
    network.pretend_hosts(1)
WORLD.Dup().allgather(None)  # whatever MPI opens for itself is open now
before = network.listeners()
try:
    with expose("create", np.zeros(1)) as w:
        with w.epoch():
            w.win.Accumulate(np.ones(1), w.right)
        assert w.settled()[0] == 1
        for address, port in network.listeners() - before:
            report("listening:", f"{address} {port}")
except MPI.Exception as error:
    report("refused:", error)
finish()
