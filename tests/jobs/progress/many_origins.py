"""Rank 0 computes, and more origins send it requests than it polls rings: all at once, and then one after another."""

import time

import numpy as np
from support.reporting import finish
from support.windows import WORLD, expose

ROUNDS = 100  # enough for each ring to be polled for a while, and to be dropped again
ORIGINS = WORLD.size - 1

one, tickets = np.ones(1, "i8"), np.zeros((ROUNDS, 1), "i8")
with expose("create", np.zeros(2, "i8")) as w, w.epoch():
    w.comm.Barrier()
    if w.rank == 0:
        deadline = time.monotonic() + 30
        while (counts := w.local.tolist()) != [ROUNDS * ORIGINS, ORIGINS]:
            assert time.monotonic() < deadline, f"only {counts} were served"
    else:
        for ticket in tickets:
            w.win.Fetch_and_op(one, ticket, 0, w.at(0, 0))
            w.win.Flush(0)
        if w.rank > 1:
            w.comm.recv(source=w.left)
        w.win.Accumulate(one, 0, w.at(0, 1))
        w.win.Flush(0)
        if w.rank < ORIGINS:
            w.comm.send(None, w.right)
    assert np.array_equal(np.sort(w.comm.allgather(tickets)[1:], axis=None), np.arange(ROUNDS * ORIGINS))
finish()
