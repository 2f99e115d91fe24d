"""Puts with derived datatypes into a cube of 128 doubles a side: halos, scattered words, and types made on the spot."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal

from ..harness import Batch, Bench
from ..results import Case
from ..windows import Target, from_origin

SIDE = 128
CUBE = (SIDE,) * 3
WORDS = SIDE**3


def box(sizes: tuple[int, ...], starts: tuple[int, ...] = (0, 0, 0)) -> MPI.Datatype:
    return MPI.DOUBLE.Create_subarray(CUBE, sizes, starts).Commit()


def scattered() -> MPI.Datatype:
    return MPI.DOUBLE.Create_indexed_block(1, np.random.default_rng(0).permutation(WORDS)[:8192].tolist()).Commit()


@contextmanager
def kept(target: Target, make: Callable[[], MPI.Datatype], on_both_sides: bool) -> Iterator[Batch]:
    win, rank, datatype = target.win, target.rank, make()
    cube, packed, expected = np.arange(WORDS) + 1.0, np.empty(datatype.size // 8), np.zeros(WORDS)
    whole = partial(MPI.buffer.fromaddress, nbytes=datatype.extent)
    datatype.Pack(whole(cube.ctypes.data), packed, 0, MPI.COMM_SELF)
    datatype.Unpack(packed, 0, whole(expected.ctypes.data), MPI.COMM_SELF)
    origin, place = (cube, 1, datatype) if on_both_sides else packed, (target.start, 1, datatype)

    def batch(count: int) -> None:
        for _ in range(count):
            win.Put(origin, rank, place)
            win.Flush(rank)

    with target.epoch():
        yield batch
        assert_array_equal(target.read(np.float64), expected)
    datatype.Free()


@contextmanager
def made_each_time(target: Target, places: int) -> Iterator[Batch]:
    """A box of 8 doubles a side, at each of so many places in turn."""
    win, rank, ones, expected = target.win, target.rank, np.ones(8**3), np.zeros(CUBE)
    corners = [(0, *divmod(place, SIDE - 7)) for place in range(places)]
    turns, total = itertools.cycle(corners), 0

    def batch(count: int) -> None:
        nonlocal total
        total += count
        for corner in itertools.islice(turns, count):
            datatype = box((8, 8, 8), corner)
            win.Put(ones, rank, (target.start, 1, datatype))
            datatype.Free()
            win.Flush(rank)

    with target.epoch():
        yield batch
        for _, row, column in corners[:total]:
            expected[:8, row : row + 8, column : column + 8] = 1
        assert_array_equal(target.read(np.float64), expected.ravel())


def run(bench: Bench) -> None:
    operations = {
        "a face in rows, on both sides": partial(kept, make=partial(box, (SIDE, 1, SIDE)), on_both_sides=True),
        "a face of single words, on both sides": partial(kept, make=partial(box, (SIDE, SIDE, 1)), on_both_sides=True),
        "8,192 scattered words": partial(kept, make=scattered, on_both_sides=False),
        "the same box, made each time": partial(made_each_time, places=1),
        "a new box each time": partial(made_each_time, places=(SIDE - 7) ** 2),
    }
    for flavor in bench.choose(full=["allocate", "create"], quick=["allocate"]):
        for name, operation in operations.items():
            bench.compare(Case(flavor, name), from_origin(bench.comm, flavor, operation, 8 * WORDS))
