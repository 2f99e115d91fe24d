"""Dynamic load balancing with a `TaskPool`: all work begins as one task on rank 0, and idle ranks steal.

    mpiexec -n 4 python examples/load_balancing.py

A task is a range of rows of the Mandelbrot set, whose costs differ widely. A large one makes two tasks of its halves.
"""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

PLANE = np.linspace(-2, 1, 1024) + 1j * np.linspace(-1.5, 1.5, 768)[:, None]
STRIP = 12  # rows
ITERATIONS = 200


def escape_times(points: NDArray[np.complex128]) -> NDArray[np.int64]:
    c = points.ravel()
    z, alive, times = np.zeros_like(c), np.arange(c.size), np.zeros(c.size, np.int64)
    for _ in range(ITERATIONS):
        z = z * z + c
        inside = abs(z) <= 2
        z, c, alive = z[inside], c[inside], alive[inside]
        times[alive] += 1
    return times.reshape(points.shape)


def main() -> None:
    world, strips = MPI.COMM_WORLD, 0
    with osc_rdma.GlobalArray(PLANE.shape, np.int64, world) as image:
        pool = osc_rdma.TaskPool([range(len(PLANE))] if world.rank == 0 else [], world)
        for rows in pool:
            if len(rows) > STRIP:
                pool.put(rows[: len(rows) // 2])
                pool.put(rows[len(rows) // 2 :])
            else:
                image.accumulate(slice(rows.start, rows.stop), escape_times(PLANE[rows]))
                strips += 1
        np.testing.assert_array_equal(image.local, escape_times(PLANE[image.local_slice]))
    if counts := world.gather(strips):
        print(f"strips per rank: {counts}; each was drawn once and matches NumPy")


if __name__ == "__main__":
    main()
