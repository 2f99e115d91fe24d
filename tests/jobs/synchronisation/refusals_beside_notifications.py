"""One thread's puts are refused by the target, while another's notified puts share the link with them.

The refused ones go to a region that the origin remembers, and that the target has detached.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI
from support.reporting import finish
from support.windows import WORLD, dynamic_over, expose, fails_with

WORDS, ROUNDS = 1 << 20, 8
values = np.arange(WORDS)
every_other = MPI.INT64_T.Create_vector(WORDS, 1, 2).Commit()  # many requests, between which the other thread runs
region = np.zeros(8192)  # large enough for the same lane
has_begun, is_over = threading.Event(), threading.Event()


def keep_putting(w):
    while not is_over.wait(1e-4):
        w.win.Put(region, 1, w.at(1))
        has_begun.set()


with expose("create", np.zeros(2 * WORDS, "i8")) as good, dynamic_over(region) as stale:
    good.win.Set_num_notify(1)
    stale.win.Set_num_notify(1)
    stale.win.Attach(region)
    WORLD.Barrier()
    with good.epoch(), stale.epoch(), ThreadPoolExecutor(1) as pool:
        if WORLD.rank == 0:
            stale.win.Put_notify(region, 1, stale.at(1))
            stale.win.Flush(1)
        WORLD.Barrier()
        stale.win.Detach(region)
        WORLD.Barrier()
        if WORLD.rank == 0:
            putting = pool.submit(keep_putting, stale)
            has_begun.wait()
            for _ in range(ROUNDS):
                good.win.Put_notify(values, 1, (0, 1, every_other))
            is_over.set()
            putting.result()
            stale.win.Put_notify(region, 1, stale.at(1))
            stale.win.Put_notify(region[:1], 1, stale.at(1))
            with fails_with(MPI.ERR_RMA_RANGE):
                stale.win.Flush(1)
    landed = good.settled()
    if WORLD.rank == 1:
        assert np.array_equal(landed[::2], values)
        counted = good.win.Get_notify_value(), stale.win.Get_notify_value()
        assert counted == (ROUNDS, 1), counted
every_other.Free()
finish()
