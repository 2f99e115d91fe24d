"""Heat diffusion on a periodic grid, in blocks with a halo of ghost cells.

    mpiexec -n 4 python examples/halo_exchange.py [numpy | torch | torch:cuda | cupy]

Each rank computes on its own block, and `update_ghosts` brings it the edges of its neighbours'. The argument chooses
the memory. On the GPUs of one host, the loop only enqueues work.
"""

import sys
from importlib import import_module
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

Grid = NDArray[np.float64]

SHAPE = 128, 128
STEPS = 200


def initial_grid() -> Grid:
    return np.random.default_rng(1).random(SHAPE)


def diffuse(padded: Grid) -> Grid:
    return 0.25 * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:])


def run(comm: MPI.Intracomm, like: Any = None) -> tuple[tuple[slice, ...], Grid]:
    """Return which block is this rank's, and its values after `STEPS` steps."""
    with osc_rdma.GlobalArray(SHAPE, float, comm, grid=(0, 0), ghosts=1, periodic=True, like=like) as heat:
        local, padded = heat.local, heat.padded
        heat.local = initial_grid()[heat.local_slices]
        for _ in range(STEPS):
            heat.update_ghosts()
            local[...] = diffuse(padded)
        return heat.local_slices, local


def check(block: tuple[slice, ...], values: Grid) -> None:
    grid = initial_grid()
    for _ in range(STEPS):
        grid = diffuse(np.pad(grid, 1, mode="wrap"))
    np.testing.assert_array_equal(values.tolist(), grid[block])


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    library, _, device = (sys.argv[1] if len(sys.argv) > 1 else "numpy").partition(":")
    check(*run(world, import_module(library).asarray([0], **{"device": device} if device else {})))
    world.Barrier()
    if world.rank == 0:
        print(f"halo exchange: {STEPS} steps on {world.size} block(s) match NumPy")
