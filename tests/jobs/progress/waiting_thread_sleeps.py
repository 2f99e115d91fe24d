"""The thread that passes on an interrupted `Lock`'s ticket waits for long, and must sleep meanwhile."""

import time

import numpy as np
from support.interrupt import assert_interruptible
from support.reporting import finish
from support.windows import expose

SECONDS = 1

with expose("allocate", np.zeros(1)) as w:
    if w.rank == 1:
        w.win.Lock(1)
    w.comm.Barrier()
    if w.rank == 0:
        assert_interruptible(w.win.Lock, 1)
        before = time.process_time()
        time.sleep(SECONDS)
        used = time.process_time() - before
        assert used < SECONDS / 4, f"{used:.3f} s of processor time in {SECONDS} s"
    else:
        time.sleep(SECONDS)
    w.comm.Barrier()
    if w.rank == 1:
        w.win.Unlock(1)
finish()
