"""Locks and accumulates after puts and gets of several packets, which hang Open MPI's windows on libfabric's `rxd`.

The sums are those that Open MPI's own accumulates get wrong. Run it across hosts, with OSC_RDMA_TRANSPORTS=mpi.
"""

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.reporting import finish
from support.windows import MAIN_FLAVORS, WORLD, expose, locked

PUTS, BYTES, BLOCK = 1000, 20_000, 5000


def small_puts_and_one_get(flavor):
    values, fetched = np.arange(float(PUTS)), np.zeros(PUTS)
    with expose(flavor, np.zeros(PUTS)) as w, w.epoch():
        assert "mpi" in w.transports
        for index in range(PUTS):
            w.win.Put(values[index : index + 1], w.right, w.at(w.right, index))
        w.win.Flush(w.right)
        w.win.Get(fetched, w.right, w.at(w.right))
    assert_array_equal(fetched, values)


def large_transfers(w, target):
    """Each is the last transfer before the atomic that unlocks."""
    blocks = MPI.BYTE.Create_vector(2, BLOCK, 2 * BLOCK).Commit()
    for size, count, datatype in (BYTES, BYTES, MPI.BYTE), (2 * BLOCK, 1, blocks):
        values, fetched = np.random.default_rng(size).integers(256, size=size, dtype="u1"), np.zeros(size, "u1")
        with locked(w.win, target):
            w.win.Put(values, target, (w.at(target), count, datatype))
        with locked(w.win, target):
            w.win.Rget(fetched, target, (w.at(target), count, datatype)).Wait()
        assert_array_equal(fetched, values)
    blocks.Free()
    WORLD.Barrier()


def large_sums(w):
    before, added = w.settled(), np.full(BYTES, 100, "u1")
    with w.epoch():
        w.win.Accumulate(added, w.right, w.at(w.right))
    assert_array_equal(w.settled(), before + added)


for flavor in MAIN_FLAVORS:
    small_puts_and_one_get(flavor)
    with expose(flavor, np.zeros(BYTES, "u1")) as w:
        large_transfers(w, w.right)
        large_transfers(w, w.rank)
        large_sums(w)
finish()
