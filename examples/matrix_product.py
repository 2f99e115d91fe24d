"""Multiply two matrices that are split into blocks along both axes.

    mpiexec -n 4 python examples/matrix_product.py

Each rank computes its own block of the product. It fetches the panels of the factors that it needs, whoever holds them,
and the next pair travels while it multiplies the current one. No rank waits for another on the way.
"""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

Matrix = NDArray[np.float64]

SIZE = 768
PANEL = 128


def factor(number: int, block: tuple[slice, ...]) -> Matrix:
    """A block of a matrix of small integers, whose products are exact."""
    rows, columns = np.arange(SIZE)[block[0], None], np.arange(SIZE)[block[1]]
    return ((rows * (number + 2) + columns * 5 + rows * columns) % 7 - 3).astype(float)


def multiply(a: osc_rdma.GlobalArray, b: osc_rdma.GlobalArray, product: osc_rdma.GlobalArray) -> None:
    rows, columns = product.local_slices
    panels = [slice(start, start + PANEL) for start in range(0, SIZE, PANEL)]
    coming = a.take_async((rows, panels[0])), b.take_async((panels[0], columns))
    for following in [*panels[1:], slice(0)]:
        left, right = (each.wait() for each in coming)
        coming = a.take_async((rows, following)), b.take_async((following, columns))
        product.local[...] += left @ right


def run(comm: MPI.Intracomm) -> tuple[tuple[slice, ...], Matrix]:
    """Return which block of the product is this rank's, and its values."""
    a, b, product = (osc_rdma.GlobalArray((SIZE, SIZE), float, comm, grid=(0, 0)) for _ in range(3))
    with a, b, product:
        for number, matrix in enumerate([a, b]):
            matrix.local[...] = factor(number, matrix.local_slices)
            matrix.sync()
        multiply(a, b, product)
        return product.local_slices, product.local


def check(block: tuple[slice, ...], values: Matrix) -> None:
    np.testing.assert_array_equal(values, factor(0, (block[0], slice(None))) @ factor(1, (slice(None), block[1])))


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    check(*run(world))
    world.Barrier()
    if world.rank == 0:
        print(f"matrix product: {world.size} block(s) of {SIZE} x {SIZE} match NumPy")
