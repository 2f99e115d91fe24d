"""Keeps 5,000 windows alive, each with its own data, in a process that may open 1024 descriptors."""

import resource

import numpy as np
from support.reporting import finish
from support.windows import WORLD, locked

from osc_rdma import Win

COUNT = 5000

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
peer = 1 - WORLD.rank
windows = [Win.Allocate(8, comm=WORLD) if n % 2 else Win.Create(bytearray(8), comm=WORLD) for n in range(COUNT)]
for number, win in enumerate(windows):
    with locked(win, peer):
        win.Put(np.array([number]), peer)
WORLD.Barrier()
for number, win in enumerate(windows):
    with locked(win, WORLD.rank):
        assert np.frombuffer(win, "i8")[0] == number
    win.Free()
finish()
