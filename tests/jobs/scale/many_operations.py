"""Two ranks flood each other with a million operations each, on temporary buffers, before one flush."""

import numpy as np
from support.process import MIB, status_bytes
from support.reporting import finish
from support.windows import expose

COUNT = 1_000_000

ones = np.ones(4, "i8")
with expose("create", np.zeros(2, "i8")) as w:
    win, peer, before = w.win, w.right, status_bytes("VmRSS")
    with w.epoch():
        for _ in range(COUNT // 2):
            win.Put(ones[:1], peer, 0)
            win.Accumulate(ones[:1], peer, 8)
        growth = status_bytes("VmRSS") - before
    assert growth < 32 * MIB, f"pending operations took {growth // MIB} MiB"
    assert w.settled().tolist() == [1, COUNT // 2]
finish()
