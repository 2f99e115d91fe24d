"""Search a random graph level by level, in a loop that Numba compiles.

    mpiexec -n 4 python examples/breadth_first_search.py

Each rank holds the edges of its own vertices, and offers the next level to their neighbours wherever those lie.
A batch collects those updates, and sends them by the thousand.
"""

import numba
import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

Numbers = NDArray[np.int64]

VERTICES = 1 << 16
DEGREE = 8
UNSEEN = VERTICES  # above any level


def edges_of(vertices: slice) -> Numbers:
    """A row of neighbours for each vertex."""
    return np.random.default_rng(0).integers(VERTICES, size=(VERTICES, DEGREE))[vertices].copy()


@numba.njit(nogil=True)
def visit(levels: osc_rdma.GlobalArray, frontier: Numbers, edges: Numbers, level: int) -> None:
    for vertex in frontier:
        for neighbour in edges[vertex]:
            levels.accumulate(neighbour, level, np.minimum)


def run(comm: MPI.Intracomm, edges: Numbers) -> NDArray[np.int32]:
    """Return the levels of this rank's vertices."""
    with osc_rdma.GlobalArray(VERTICES, np.int32, comm) as levels:
        levels.local, level = UNSEEN, 1
        if comm.rank == 0:
            levels[0] = level
        while comm.allreduce(len(frontier := np.flatnonzero(levels.local == level))):
            level += 1
            with levels.batch():
                visit(levels, frontier, edges, level)
            levels.sync()
        return levels.local


def own_vertices(comm: MPI.Intracomm) -> slice:
    part = np.array_split(np.arange(VERTICES), comm.size)[comm.rank]
    return slice(part[0], part[-1] + 1)


def check(found: NDArray[np.int32], comm: MPI.Intracomm) -> None:
    edges, levels, frontier, level = edges_of(slice(None)), np.full(VERTICES, UNSEEN), np.array([0]), 0
    while len(frontier):
        levels[frontier] = level = level + 1
        neighbours = np.unique(edges[frontier])
        frontier = neighbours[levels[neighbours] == UNSEEN]
    np.testing.assert_array_equal(found, levels[own_vertices(comm)])


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    levels = run(world, edges_of(own_vertices(world)))
    check(levels, world)
    depth = world.allreduce(levels.max(where=levels != UNSEEN, initial=0), MPI.MAX)
    if world.rank == 0:
        print(f"breadth-first search: {depth} levels of {VERTICES} vertices match NumPy")
