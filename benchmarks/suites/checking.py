"""What `--check` costs loops that do nothing but one-sided calls. The column "native" holds osc_rdma unchecked.

Every rank runs the loop on the next one, and none of the loops has a race.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
from mpi4py import MPI

import osc_rdma

from ..harness import Batch, Bench
from ..results import Case
from ..windows import NativeWin
from .examples import end_to_end

WORDS = 1 << 17
ONE, LARGE = np.ones(1, np.int64), np.ones(WORDS, np.int64)
PLACES = np.random.default_rng(0).permutation(4000).tolist()
Loop = Callable[[MPI.Win, int, int], None]


def put_and_flush(win: MPI.Win, rank: int, count: int, values: np.ndarray = ONE) -> None:
    win.Lock_all()
    for _ in range(count):
        win.Put(values, rank)
        win.Flush(rank)
    win.Unlock_all()


def fetch_and_flush(win: MPI.Win, rank: int, count: int) -> None:
    old = np.zeros(1, np.int64)
    win.Lock_all()
    for _ in range(count):
        win.Fetch_and_op(ONE, old, rank)
        win.Flush(rank)
    win.Unlock_all()


def scattered_puts(win: MPI.Win, rank: int, count: int) -> None:
    for _ in range(count):
        win.Lock_all()
        for place in PLACES:
            win.Put(ONE, rank, place)
        win.Unlock_all()


def locked_put(win: MPI.Win, rank: int, count: int) -> None:
    for _ in range(count):
        win.Lock(rank)
        win.Put(ONE, rank)
        win.Unlock(rank)


def fenced_put(win: MPI.Win, rank: int, count: int) -> None:
    win.Fence()
    for _ in range(count):
        win.Put(ONE, rank)
        win.Fence()


LOOPS: dict[str, Loop] = {
    "put and flush": put_and_flush,
    "fetch-and-add and flush": fetch_and_flush,
    "4,000 scattered puts": scattered_puts,
    "put 1 MiB and flush": partial(put_and_flush, values=LARGE),
    "lock, put, unlock": locked_put,
    "put and fence": fenced_put,
}


def setting_of(window_class: type[MPI.Win]) -> AbstractContextManager[object]:
    return patch.dict(os.environ, OSC_RDMA_CHECK="0" if window_class is NativeWin else "1")


@contextmanager
def whole_program(window_class: type[MPI.Win], comm: MPI.Intracomm) -> Iterator[Batch]:
    with end_to_end(osc_rdma.Win, comm, "hash_table") as run:

        def batch(count: int) -> float | None:
            with setting_of(window_class):
                return run(count)

        yield batch


@contextmanager
def looping(window_class: type[MPI.Win], comm: MPI.Intracomm, flavor: str, loop: Loop) -> Iterator[Batch]:
    with setting_of(window_class):
        if flavor == "allocate":
            win = osc_rdma.Win.Allocate(LARGE.nbytes, 8, comm=comm)
        else:
            win = osc_rdma.Win.Create(np.zeros_like(LARGE), 8, comm=comm)
    batch = partial(loop, win, (comm.rank + 1) % comm.size)
    batch(300)  # past the first turns, at which the checker looks closer
    yield batch
    win.Free()


def run(bench: Bench) -> None:
    bench.compare(Case("a whole program", "hash_table"), partial(whole_program, comm=bench.comm), count=1)
    for flavor in ("allocate", "create"):
        for name, loop in LOOPS.items():
            bench.compare(Case(flavor, name), partial(looping, comm=bench.comm, flavor=flavor, loop=loop))
