"""Creations across hosts that one rank leaves or fails in, once they take the fewest steps."""

import contextlib
import errno
from unittest.mock import patch

import numpy as np
from mpi4py import MPI
from support.interrupt import assert_interruptible
from support.reporting import finish
from support.windows import WORLD, expose, fails_with

from osc_rdma import Win
from osc_rdma._team.team import Team

HAS_NEIGHBOURS = WORLD.size > 2


def assert_windows_work():
    with expose("allocate", np.zeros(1)) as w:
        with w.epoch():
            w.win.Accumulate(np.ones(1), w.right)
        assert w.settled()[0] == 1


for _ in range(2):
    assert_windows_work()

for leaver in {0, WORLD.size - 1}:
    if WORLD.rank == leaver:
        assert_interruptible(Win.Allocate, 8, 1, MPI.INFO_NULL, WORLD)
    WORLD.Barrier()
    if WORLD.rank != leaver:
        with fails_with(MPI.ERR_OTHER if HAS_NEIGHBOURS else MPI.ERR_RMA_SYNC, f"rank {leaver} .*was interrupted"):
            Win.Allocate(8, comm=WORLD).Free()
    assert_windows_work()

if HAS_NEIGHBOURS:
    cannot_map = patch.object(Team, "map", side_effect=OSError(errno.ENOMEM, "no room for the host lock"))
    with cannot_map if WORLD.rank == WORLD.size - 1 else contextlib.nullcontext():
        with fails_with(MPI.ERR_NO_MEM, "no room for the host lock"):
            Win.Allocate(8, comm=WORLD)
    assert_windows_work()
finish()
