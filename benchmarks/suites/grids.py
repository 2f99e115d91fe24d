"""GlobalArray in blocks: updates of the halo, and the two grid examples from end to end, beside two-sided MPI."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal

import osc_rdma

from .. import two_sided
from ..harness import Batch, Bench
from ..results import Case
from ..windows import NativeWin

SHAPES = (128, 128), (1024, 1024), (4096, 4096), (64, 64, 64), (256, 256, 256)
EXAMPLES = "halo_exchange", "matrix_product"


@contextmanager
def updating(window_class: type[MPI.Win], comm: MPI.Intracomm, shape: tuple[int, ...], axis: int) -> Iterator[Batch]:
    grid = [comm.size if each == axis else 1 for each in range(len(shape))]
    cart = comm.Create_cart(grid, periods=[True] * len(shape))
    with ExitStack() as stack:
        if window_class is NativeWin:
            padded = np.zeros([each.stop - each.start + 2 for each in two_sided.own_block(cart, shape)])
            update = two_sided.halo_update(cart, padded)
        else:
            array = stack.enter_context(osc_rdma.GlobalArray(shape, float, comm, grid, ghosts=1, periodic=True))
            padded, update = array.padded, array.update_ghosts
        padded[(slice(1, -1),) * len(shape)] = comm.rank

        def batch(count: int) -> None:
            for _ in range(count):
                update()

        yield batch
        for side, neighbour in zip((0, -1), cart.Shift(axis, 1), strict=True):
            assert_array_equal(padded.take(side, axis), neighbour)
    cart.Free()


@contextmanager
def end_to_end(window_class: type[MPI.Win], comm: MPI.Intracomm, name: str) -> Iterator[Batch]:
    example = import_module(f"examples.{name}")
    run = getattr(two_sided, f"run_{name}") if window_class is NativeWin else example.run

    def batch(count: int) -> float:
        begin = time.perf_counter()
        results = [run(comm) for _ in range(count)]
        elapsed = time.perf_counter() - begin
        for result in results:
            example.check(*result)
        return elapsed

    yield batch


def run(bench: Bench) -> None:
    for shape in SHAPES:
        for axis, name in ((0, "first"), (len(shape) - 1, "last")):
            case = Case(f"update of a periodic halo, {name} axis split, beside Sendrecv", " x ".join(map(str, shape)))
            bench.compare(case, partial(updating, comm=bench.comm, shape=shape, axis=axis))
    for name in EXAMPLES:
        bench.compare(
            Case("one run, beside two-sided MPI", name), partial(end_to_end, comm=bench.comm, name=name), count=1
        )
