"""Passive-target operations that several suites time. Each covers the whole of its target and checks it afterwards.

The timed loops are written out, since a call through a helper would cost as much as the fastest operations.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal

from .harness import Batch
from .windows import Target


@contextmanager
def put(target: Target) -> Iterator[Batch]:
    win, rank, start = target.win, target.rank, target.start
    data = np.arange(target.nbytes // 8) + 1

    def batch(count: int) -> None:
        for _ in range(count):
            win.Put(data, rank, start)
            win.Flush(rank)

    with target.epoch():
        yield batch
        assert_array_equal(target.read(), data)


@contextmanager
def get(target: Target) -> Iterator[Batch]:
    win, rank, start = target.win, target.rank, target.start
    data = np.arange(target.nbytes // 8) + 1
    fetched = np.zeros_like(data)

    def batch(count: int) -> None:
        for _ in range(count):
            win.Get(fetched, rank, start)
            win.Flush(rank)

    with target.epoch():
        win.Put(data, rank, start)
        win.Flush(rank)
        yield batch
        assert_array_equal(fetched, data)


@contextmanager
def accumulate(target: Target) -> Iterator[Batch]:
    """Sum doubles."""
    win, rank, start = target.win, target.rank, target.start
    data, total = np.arange(target.nbytes // 8) + 1.0, 0

    def batch(count: int) -> None:
        nonlocal total
        total += count
        for _ in range(count):
            win.Accumulate(data, rank, start)
            win.Flush(rank)

    with target.epoch():
        yield batch
        assert_array_equal(target.read(np.float64), total * data)


@contextmanager
def fetch_add(target: Target) -> Iterator[Batch]:
    win, rank, start = target.win, target.rank, target.start
    one, old, total = np.ones(1, np.int64), np.zeros(1, np.int64), 0

    def batch(count: int) -> None:
        nonlocal total
        total += count
        for _ in range(count):
            win.Fetch_and_op(one, old, rank, start)
            win.Flush(rank)

    with target.epoch():
        yield batch
        assert_array_equal(old, total - 1)


@contextmanager
def lock_put_unlock(target: Target) -> Iterator[Batch]:
    win, rank, start = target.win, target.rank, target.start
    data = np.arange(target.nbytes // 8) + 1

    def batch(count: int) -> None:
        for _ in range(count):
            win.Lock(rank)
            win.Put(data, rank, start)
            win.Unlock(rank)

    yield batch
    with target.epoch():
        assert_array_equal(target.read(), data)


@contextmanager
def strided(target: Target, verb: str, block_bytes: int) -> Iterator[Batch]:
    """`Put`, `Get` or `Accumulate` between contiguous doubles and every other block of the target."""
    win, rank = target.win, target.rank
    block, blocks = block_bytes // 8, target.nbytes // (2 * block_bytes)
    vector = MPI.DOUBLE.Create_vector(blocks, block, 2 * block).Commit()
    place, transfer = (target.start, 1, vector), getattr(win, verb)
    data = np.arange(blocks * block).reshape(blocks, block) + 1.0
    origin, total = np.zeros_like(data) if verb == "Get" else data.copy(), 0

    def batch(count: int) -> None:
        nonlocal total
        total += count
        for _ in range(count):
            transfer(origin, rank, place)
            win.Flush(rank)

    with target.epoch():
        if verb == "Get":
            win.Put(data, rank, place)
            win.Flush(rank)
        yield batch
        written, gaps = np.hsplit(target.read(np.float64).reshape(blocks, 2 * block), 2)
    assert_array_equal(origin, data)
    assert_array_equal(written, total * data if verb == "Accumulate" else data)
    assert_array_equal(gaps, 0)
    vector.Free()


@contextmanager
def stream(target: Target, verb: str, message_bytes: int) -> Iterator[Batch]:
    """`Put`, `Get` or `Accumulate` each message of the target in turn, and flush once."""
    win, rank = target.win, target.rank
    data = np.arange(target.nbytes // 8) + 1
    origin, total = np.zeros_like(data) if verb == "Get" else data.copy(), 0
    places = range(target.start, target.start + target.nbytes, message_bytes)
    messages, transfer = list(zip(origin.reshape(len(places), -1), places, strict=True)), getattr(win, verb)

    def batch(count: int) -> None:
        nonlocal total
        total += count
        for _ in range(count):
            for message, place in messages:
                transfer(message, rank, place)
            win.Flush(rank)

    with target.epoch():
        if verb == "Get":
            win.Put(data, rank, target.start)
            win.Flush(rank)
        yield batch
        assert_array_equal(origin, data)
        assert_array_equal(target.read(), total * data if verb == "Accumulate" else data)
