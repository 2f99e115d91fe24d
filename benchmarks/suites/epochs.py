"""A whole epoch around one 8-byte put, in each mode of synchronisation."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal

from .. import operations
from ..harness import Batch, Bench
from ..results import Case
from ..windows import FLAVORS, Target, from_all, from_origin, idle


@contextmanager
def fence(target: Target, comm: MPI.Intracomm) -> Iterator[Batch]:
    win, rank, start = target.win, target.rank, target.start
    data, is_origin = np.array([7]), comm.rank == 0

    def batch(count: int) -> None:
        for _ in range(count):
            if is_origin:
                win.Put(data, rank, start)
            win.Fence()

    win.Fence(MPI.MODE_NOPRECEDE)
    yield batch
    win.Fence(MPI.MODE_NOSUCCEED)
    with target.epoch():
        assert_array_equal(target.read(), data)


@contextmanager
def post_start(target: Target, comm: MPI.Intracomm) -> Iterator[Batch]:
    win, rank, start = target.win, target.rank, target.start
    data, everyone = np.array([7]), comm.Get_group()
    partner = everyone.Incl([rank if comm.rank == 0 else 0])

    def access(count: int) -> None:
        for _ in range(count):
            win.Start(partner)
            win.Put(data, rank, start)
            win.Complete()

    def expose(count: int) -> None:
        for _ in range(count):
            win.Post(partner)
            win.Wait()

    yield {0: access, rank: expose}.get(comm.rank, idle)
    partner.Free()
    everyone.Free()
    with target.epoch():
        assert_array_equal(target.read(), data)


def run(bench: Bench) -> None:
    for flavor in FLAVORS:
        bench.compare(Case(flavor, "lock, unlock"), from_origin(bench.comm, flavor, operations.lock_put_unlock))
        bench.compare(Case(flavor, "fence"), from_all(bench.comm, flavor, fence))
        bench.compare(Case(flavor, "post, start, complete, wait"), from_all(bench.comm, flavor, post_start))
