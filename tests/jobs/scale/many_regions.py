"""Attaches 100,000 regions in random order, writes to each, and detaches them in another order."""

import numpy as np
from support.reporting import finish
from support.windows import dynamic_over

COUNT = 100_000

pool, random = np.zeros((COUNT, 2), "i8"), np.random.default_rng(5)
regions, values = pool[:, :1], np.arange(COUNT).reshape(-1, 1)
with dynamic_over(pool) as w:
    for index in random.permutation(COUNT).tolist():
        w.win.Attach(regions[index])
    w.comm.Barrier()
    peer = w.right
    with w.epoch():
        for index in random.permutation(COUNT).tolist():
            w.win.Put(values[index], peer, w.at(peer, 2 * index))
    assert np.array_equal(w.settled(), values * [1, 0])
    for index in random.permutation(COUNT).tolist():
        w.win.Detach(regions[index])
finish()
