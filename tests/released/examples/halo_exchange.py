"""Heat diffusion on a periodic grid, with the halos exchanged by `Put` between fences.

    mpiexec -n 4 python examples/halo_exchange.py

Each rank holds one tile in an ordinary NumPy array, with a border of one cell. Subarray datatypes describe the edges on
both sides of each put, so the program packs nothing.
"""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

Grid = NDArray[np.float64]

TILE = 64
STEPS = 200


def initial_grid(comm: MPI.Intracomm) -> Grid:
    rows, columns = MPI.Compute_dims(comm.size, 2)
    return np.random.default_rng(1).random((rows * TILE, columns * TILE))


def own_tile(grid: Grid, rank: int) -> Grid:
    row, column = divmod(rank, grid.shape[1] // TILE)
    return grid[row * TILE : (row + 1) * TILE, column * TILE : (column + 1) * TILE]


def diffuse(padded: Grid) -> Grid:
    return 0.25 * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:])


def line(axis: int, index: int) -> MPI.Datatype:
    """Describe one row (axis 0) or column (axis 1) of a padded tile, without its two ends."""
    shape, start = [TILE, TILE], [1, 1]
    shape[axis], start[axis] = 1, index
    return MPI.DOUBLE.Create_subarray([TILE + 2, TILE + 2], shape, start).Commit()


def run(window_class: type[MPI.Win], comm: MPI.Intracomm) -> Grid:
    """Return this rank's tile after `STEPS` steps."""
    cart = comm.Create_cart(MPI.Compute_dims(comm.size, 2), periods=[True, True])
    exchanges = []
    for axis in (0, 1):
        before, after = cart.Shift(axis, 1)
        exchanges += [(before, line(axis, 1), line(axis, TILE + 1)), (after, line(axis, TILE), line(axis, 0))]

    padded = np.pad(own_tile(initial_grid(comm), comm.rank), 1)
    win = window_class.Create(padded, padded.itemsize, comm=cart)
    for _ in range(STEPS):
        win.Fence(MPI.MODE_NOPRECEDE)
        for neighbour, edge, halo in exchanges:
            win.Put([padded, 1, edge], neighbour, (0, 1, halo))
        win.Fence(MPI.MODE_NOSUCCEED)
        padded[1:-1, 1:-1] = diffuse(padded)

    win.Free()
    cart.Free()
    for _, edge, halo in exchanges:
        edge.Free()
        halo.Free()
    return padded[1:-1, 1:-1]


def check(tile: Grid, comm: MPI.Intracomm) -> None:
    grid = initial_grid(comm)
    for _ in range(STEPS):
        grid = diffuse(np.pad(grid, 1, mode="wrap"))
    np.testing.assert_array_equal(tile, own_tile(grid, comm.rank))


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    check(run(osc_rdma.Win, world), world)
    world.Barrier()
    if world.rank == 0:
        print(f"halo exchange: {STEPS} steps on {world.size} tile(s) of {TILE} x {TILE} match NumPy")
