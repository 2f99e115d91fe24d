"""Ranks that can't see each other in /proc still map each other's memory, and wait for each other."""

import ctypes
import sys
import time

import numpy as np
from support.process import MIB
from support.reporting import finish, report
from support.windows import FLAVORS, WORLD, expose, host_comm

PR_SET_DUMPABLE = 4

if host_comm().size < WORLD.size:
    report("unavailable:", "the MPI does not take the ranks for neighbours")
    sys.exit()
for_ordinary = {"cma", "fifo"}
for turn, size in enumerate([1000, 8 * MIB]):
    if sys.argv[1:] == [f"undumpable from turn {turn}"]:
        assert ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) == 0
        for_ordinary = {"fifo"}
    for flavor in FLAVORS:
        with expose(flavor, np.zeros(size, "u1")) as w:
            with w.epoch():
                w.win.Put(np.full(size // 2, 1 + w.rank, "u1"), w.right, w.at(w.right))
                w.win.Accumulate(np.full(8, 9, "u1"), w.right, w.at(w.right, size - 8))
            assert w.settled()[[0, size // 2 - 1, size // 2, -1]].tolist() == [1 + w.left, 1 + w.left, 0, 9]
            used = {name for name, counts in w.win.stats().items() if counts["operations"]}
            assert used and used <= (for_ordinary if flavor in ("create", "dynamic") else {"shm"}), (flavor, used)

with expose("allocate", np.zeros(1)) as w:
    time.sleep(0.5 * w.rank)  # several looks for a dead peer
    w.win.Fence()
finish()
