"""On two test hosts with one rank each: reports the transports, and the addresses at which rank 0 reached rank 1."""

import numpy as np
from support import network
from support.reporting import finish, report
from support.windows import expose

ones = np.ones(1 << 14)
with expose("create", 0 * ones) as w:
    with w.epoch():
        w.win.Accumulate(ones, w.right)
    assert (w.settled() == 1).all()
    report("transports:", " ".join(w.transports))
    if w.rank == 0 and "tcp" in w.transports:
        for address in network.dialed(1):
            report("dialed:", address)
finish()
