"""All ranks contend for one exclusive lock and one counter in an ordinary array."""

import numpy as np
from support.reporting import finish
from support.windows import expose, locked

ROUNDS = 50

one, value, tickets = np.ones(1, "i8"), np.zeros(1, "i8"), np.zeros((ROUNDS, 1), "i8")
with expose("create", np.zeros(2, "i8")) as w:
    for ticket in tickets:
        with locked(w.win, 0):
            w.win.Get(value, 0, w.at(0, 0))
            w.win.Flush(0)
            value += 1
            w.win.Put(value, 0, w.at(0, 0))
        with w.epoch():
            w.win.Fetch_and_op(one, ticket, 0, w.at(0, 1))
    w.win.Fence()
    assert w.rank > 0 or w.local.tolist() == [ROUNDS * w.size] * 2
    assert np.array_equal(np.sort(w.comm.allgather(tickets), axis=None), np.arange(ROUNDS * w.size))
finish()
