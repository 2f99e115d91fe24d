"""Rank 0 unlocks its neighbour, rank 1, which makes no calls. Rank 2 waits for that lock from another host.

The unlock is a store, which wakes no agent. Rank 2 is stopped meanwhile, so no request of its own does that either.
"""

import os
import time

import numpy as np
from support.interrupt import stopped
from support.lock_words import assert_lock_words_are_clear, increment, receive, waiting_here
from support.network import pretend_hosts, wait_until
from support.reporting import finish
from support.windows import WORLD, expose, locked

pretend_hosts(2)
pids = WORLD.allgather(os.getpid())
with expose("allocate", np.zeros(1, "i8")) as w:
    if w.rank == 0:
        with locked(w.win, 1):
            w.comm.send(None, 2)
            receive(w, 1)
            time.sleep(0.2)  # rank 1's agent falls asleep
            increment(w, 1)
    elif w.rank == 1:
        wait_until(lambda: waiting_here(w))
        with stopped(pids[2]):
            w.comm.send(None, 0)
            wait_until(lambda: not waiting_here(w))
        wait_until(lambda: w.local[0] == 2)
    else:
        receive(w, 0)
        with locked(w.win, 1):
            assert increment(w, 1) == 1
    assert_lock_words_are_clear(w)
finish()
