"""The times of creation and synchronisation, against the number of ranks.

Run it once for each rank count. With more ranks than cores, the times of collective calls are mostly the scheduler's:
see the suite `counts`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.testing import assert_array_equal

from ..harness import Batch, Bench
from ..results import Case
from ..windows import Target, from_all, from_origin
from . import creation, epochs

WINDOW_BYTES = 4096


@contextmanager
def lock_all(target: Target) -> Iterator[Batch]:
    win = target.win

    def batch(count: int) -> None:
        for _ in range(count):
            win.Lock_all()
            win.Unlock_all()

    yield batch


@contextmanager
def flush_all(target: Target) -> Iterator[Batch]:
    win, rank, start = target.win, target.rank, target.start
    data = np.array([7])

    def batch(count: int) -> None:
        for _ in range(count):
            win.Put(data, rank, start)
            win.Flush_all()

    with target.epoch():
        yield batch
        assert_array_equal(target.read(), data)


def run(bench: Bench) -> None:
    comm = bench.comm

    def case(group: str) -> Case:
        return Case(group, f"{comm.size} ranks", comm.size, "ranks")

    create = partial(creation.create_and_free, comm=comm, method="Allocate", nbytes=WINDOW_BYTES)
    bench.compare(case("Allocate and Free"), create, repeats=3)
    bench.compare(case("one put and Fence"), from_all(comm, "allocate", epochs.fence), repeats=3)
    bench.compare(case("Lock_all and Unlock_all on one rank"), from_origin(comm, "allocate", lock_all), repeats=3)
    bench.compare(case("one put and Flush_all on one rank"), from_origin(comm, "allocate", flush_all), repeats=3)
