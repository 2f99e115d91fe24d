"""Two threads make the process's first windows that need the agent, each on a communicator of its own."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from support.reporting import finish
from support.windows import WORLD

from osc_rdma import Win


def slow_pipe(flags, pipe=os.pipe2):
    """The agent's start lets other threads run."""
    time.sleep(0.3)
    return pipe(flags)


def agents():
    return sum(name.read_text() == "osc_rdma agent\n" for name in Path("/proc/self/task").glob("*/comm"))


os.pipe2 = slow_pipe
with ThreadPoolExecutor(2) as pool:
    windows = list(pool.map(lambda comm: Win.Create(np.zeros(1), comm=comm), [WORLD.Dup(), WORLD.Dup()]))
for win in windows:
    win.Free()
assert agents() == 1, agents()
finish()
