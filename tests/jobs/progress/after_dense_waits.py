"""Rank 0 waits so often that rank 1 stops waking its agent. Then it waits no more, and must be served all the same."""

import itertools
import time

import numpy as np
from support.reporting import finish
from support.windows import WORLD, expose

from osc_rdma import Win

RUN = 200  # waits

flags = Win.Allocate_shared(16, comm=WORLD)
stopped, served = np.frombuffer(flags.Shared_query(0)[0], "i8").reshape(2, 1)
nothing = np.zeros(1, "i8")


def spin_until(read, goal, what):
    deadline = time.monotonic() + 20
    while read() < goal:
        assert time.monotonic() < deadline, what


with expose("create", np.zeros(2, "i8")) as w:
    win = w.win
    win.Set_num_notify(2)
    looks = {"computes": lambda: w.local[1], "polls its counter": lambda: win.Get_notify_value(1)}
    with w.epoch():
        for turn, (_, doing, flushes) in enumerate(itertools.product(range(10), looks, (True, False)), 1):
            value, what = np.full(1, turn), f"rank 0 {doing}, and a put (flushed: {flushes}) has not arrived"
            w.comm.Barrier()
            if w.rank == 0:
                for count in range(RUN):
                    win.Wait_notify(0, (turn - 1) * RUN + count + 1)
                stopped[0] = turn
                spin_until(looks[doing], turn, what)
                assert w.local[1] == turn
                served[0] = turn
            else:
                for _ in range(RUN):
                    win.Put_notify(nothing, 0, w.at(0, 0), 0)
                    win.Flush(0)
                spin_until(stopped.item, turn, "rank 0 still waits")
                win.Put_notify(value, 0, w.at(0, 1), 1)
                if flushes:
                    win.Flush(0)
                spin_until(served.item, turn, what)
                win.Flush(0)
flags.Free()
finish()
