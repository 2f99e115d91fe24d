"""Wakes the agent, then measures the processor time of all threads while the program sleeps."""

import time

import numpy as np
from support.reporting import finish
from support.windows import expose

SECONDS = 1.5

with expose("create", np.zeros(1)) as w:
    with w.epoch():
        w.win.Accumulate(np.ones(1), w.right)
    assert w.settled()[0] == 1
    time.sleep(0.1)  # the agent may spin briefly after its last message
    before = time.process_time()
    time.sleep(SECONDS)
    used = time.process_time() - before
    assert used < SECONDS / 100, f"{used:.3f} s of processor time in {SECONDS} s of sleep"
finish()
