"""Atomics and locks: every rank, the owner too, increments one word.

A figure is the time for each increment that the word receives.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal

from ..harness import Batch, Bench
from ..results import Case
from ..windows import FLAVORS, Target, from_all

Increment = Callable[[Target, int], None]


def by_fetch_add(target: Target, count: int) -> None:
    win, rank, start = target.win, target.rank, target.start
    one, old = np.ones(1, np.int64), np.zeros(1, np.int64)
    for _ in range(count):
        win.Fetch_and_op(one, old, rank, start)
        win.Flush(rank)


def by_accumulate(target: Target, count: int) -> None:
    win, rank, start = target.win, target.rank, target.start
    one = np.ones(1, np.int64)
    for _ in range(count):
        win.Accumulate(one, rank, start)
        win.Flush(rank)


def by_compare_and_swap(target: Target, count: int) -> None:
    win, rank, start = target.win, target.rank, target.start
    new, expected, old = np.zeros((3, 1), np.int64)
    guess = 0
    while count:
        expected[0], new[0] = guess, guess + 1
        win.Compare_and_swap(new, expected, old, rank, start)
        win.Flush(rank)
        found = old.item()
        if found == guess:
            count, guess = count - 1, guess + 1
        else:
            guess = found


def by_exclusive_lock(target: Target, count: int) -> None:
    win, rank, start = target.win, target.rank, target.start
    value = np.zeros(1, np.int64)
    for _ in range(count):
        win.Lock(rank)
        win.Get(value, rank, start)
        win.Flush(rank)
        value[0] += 1
        win.Put(value, rank, start)
        win.Unlock(rank)


@contextmanager
def counting(target: Target, comm: MPI.Intracomm, increment: Increment) -> Iterator[Batch]:
    total = 0

    def batch(count: int) -> None:
        nonlocal total
        total += count * comm.size
        increment(target, count)

    with nullcontext() if increment is by_exclusive_lock else target.epoch():
        yield batch
    with target.epoch():
        assert_array_equal(target.read(), total)


INCREMENTS = {
    "fetch-and-add": by_fetch_add,
    "accumulate": by_accumulate,
    "compare-and-swap loop": by_compare_and_swap,
    "get and put under a lock": by_exclusive_lock,
}


def run(bench: Bench) -> None:
    for flavor in FLAVORS:
        for name, increment in INCREMENTS.items():
            trial = from_all(bench.comm, flavor, partial(counting, increment=increment))
            bench.compare(Case(flavor, name), trial, per=bench.comm.size)
