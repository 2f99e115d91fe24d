"""Every rank has thousands of small blocks in flight to every other, while all of them synchronise."""

import contextlib

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.reporting import finish
from support.windows import WORLD, expose

BLOCKS, WINDOWS, PUTS = 3000, 10, 150
rank, size = WORLD.rank, WORLD.size

with expose("create", np.zeros(BLOCKS * size)) as w:
    column = MPI.DOUBLE.Create_vector(BLOCKS, 1, size).Commit()
    with w.epoch("pscw"):
        for target in range(size):
            w.win.Put(np.arange(BLOCKS) * size + float(rank), target, (w.at(target, rank), 1, column))
    assert_array_equal(w.settled(), np.arange(BLOCKS * size))
    fetched = np.zeros((size, BLOCKS))
    with w.epoch("pscw"):
        for target in range(size):
            w.win.Get(fetched[target], target, (w.at(target, target), 1, column))
    assert_array_equal(fetched.T.ravel(), np.arange(BLOCKS * size))

with contextlib.ExitStack() as stack:  # no one window has too many
    windows = [stack.enter_context(expose("create", np.zeros(PUTS * size))) for _ in range(WINDOWS)]
    with contextlib.ExitStack() as epochs:
        for w in windows:
            epochs.enter_context(w.epoch("pscw"))
        for w in windows:
            for index in range(rank, PUTS * size, size):
                w.win.Put(np.array([float(index)]), rank ^ 1, w.at(rank ^ 1, index))
    places = np.arange(PUTS * size)
    for w in windows:
        assert_array_equal(w.settled(), np.where(places % size == rank ^ 1, places, 0))
finish()
