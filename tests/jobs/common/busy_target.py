"""Rank 0 sits in one C call that holds the GIL, until rank 1 has finished all its operations and signals."""

import ctypes
import os
import signal

import numpy as np
from support.reporting import finish
from support.windows import MAIN_FLAVORS, expose, keep_progressing, locked

signal.signal(signal.SIGWINCH, lambda *_: None)
sleep_with_gil = ctypes.PyDLL(None).sleep
values, one, tickets = np.arange(100_000), np.ones(1, "i8"), np.zeros((10, 1), "i8")

for flavor in MAIN_FLAVORS:
    with expose(flavor, np.zeros_like(values)) as w:
        target = w.comm.bcast(os.getpid())
        if w.rank == 0:
            w.comm.ssend(None, 1)
            assert sleep_with_gil(15) > 0, f"the operations on flavor {flavor} waited for their target"
            w.comm.send(None, 1)
        else:
            w.comm.recv(source=0)
            with locked(w.win, 0):
                w.win.Put(values, 0, w.at(0))
            with w.epoch():
                w.win.Accumulate(values, 0, w.at(0))
                for ticket in tickets:
                    w.win.Fetch_and_op(one, ticket, 0, w.at(0))
                    w.win.Flush(0)
            assert tickets.ravel().tolist() == list(range(10))
            while not w.comm.iprobe(0):  # a signal that comes before the sleep is lost
                os.kill(target, signal.SIGWINCH)
                keep_progressing(0.01)
            w.comm.recv(source=0)
        final = w.settled()
        assert w.rank == 1 or np.array_equal(final, np.append(10, 2 * values[1:]))
finish()
