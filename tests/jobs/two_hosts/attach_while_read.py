"""Each rank reads the highest region of every other, which keep attaching and detaching lower ones."""

import mmap
import time

import numpy as np
from support.reporting import finish
from support.windows import WORLD, dynamic_over

STEP = 2 * mmap.PAGESIZE // 8  # or else the MPI beneath would join the regions

pool = np.full(6 * STEP, WORLD.rank)
*lower, highest = (pool[start : start + 1] for start in range(0, len(pool), STEP))
seen = np.zeros(1, int)

with dynamic_over(pool) as w:
    w.win.Attach(highest)
    WORLD.Barrier()
    deadline = time.monotonic() + 3
    with w.epoch():
        while time.monotonic() < deadline:
            for change in (w.win.Attach, w.win.Detach):
                for region in lower:
                    change(region)
                    for target in range(w.size):
                        w.win.Get(seen, target, w.at(target, 5 * STEP))
                        w.win.Flush(target)
                        assert seen[0] == target
finish()
