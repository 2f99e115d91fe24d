"""Two threads make the process's first windows that need the agent, each on a communicator of its own."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support.process import thread_names
from support.reporting import finish
from support.windows import WORLD

from osc_rdma import Win


def slow_pipe(flags, pipe=os.pipe2):
    """The agent's start lets other threads run."""
    time.sleep(0.3)
    return pipe(flags)


os.pipe2 = slow_pipe
with ThreadPoolExecutor(2) as pool:
    windows = list(pool.map(lambda comm: Win.Create(np.zeros(1), comm=comm), [WORLD.Dup(), WORLD.Dup()]))
for win in windows:
    win.Free()
names = list(thread_names().values())
assert names.count("osc_rdma agent") == 1, names
finish()
