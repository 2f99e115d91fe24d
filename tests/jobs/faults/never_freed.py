"""Ends with windows alive, epochs open and operations unflushed."""

import numpy as np
from support.reporting import finish
from support.windows import WORLD

from osc_rdma import Win

local, one = np.zeros(1), np.ones(1)
windows = [Win.Allocate(8, comm=WORLD), Win.Create(local, comm=WORLD), Win.Create_dynamic(comm=WORLD)]
windows[2].Attach(np.zeros(1))
for win in windows[:2]:
    win.Lock_all()
    win.Accumulate(one, 1 - WORLD.rank)
finish()
