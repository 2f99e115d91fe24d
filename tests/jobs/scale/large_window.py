"""Allocates and fills 80 MiB on each rank."""

import numpy as np
from support.process import MIB
from support.reporting import finish
from support.windows import expose

with expose("allocate", np.full(80 * MIB, 3, "u1")) as w:
    with w.epoch("fence"):
        w.win.Put(b"\x09", w.right, w.local.size - 1)
    assert w.local[-2:].tolist() == [3, 9]
finish()
