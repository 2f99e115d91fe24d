"""Dynamic load balancing by a shared counter whose owner also computes, on `MPI.Win` and on `osc_rdma.Win`.

    mpiexec -n 4 python examples/load_balancing.py

Ranks draw strips of the Mandelbrot set, whose costs differ widely, from a counter on rank 0. A native window on
ordinary memory typically answers only when rank 0 next calls MPI, so the other ranks idle while it finishes its strip.
"""

from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

STRIPS = 48
ITERATIONS = 200


class Share(NamedTuple):
    """What one rank did: its strips by number, and the seconds that it waited for the counter."""

    strips: dict[int, NDArray[np.int64]]
    waited: float


def escape_times(strip: int) -> NDArray[np.int64]:
    heights = np.linspace(-1.5, 1.5, 16 * STRIPS).reshape(STRIPS, 16, 1)[strip]
    c = (np.linspace(-2, 1, 1024) + 1j * heights).ravel()
    z, alive, times = np.zeros_like(c), np.arange(c.size), np.zeros(c.size, np.int64)
    for _ in range(ITERATIONS):
        z = z * z + c
        inside = abs(z) <= 2
        z, c, alive = z[inside], c[inside], alive[inside]
        times[alive] += 1
    return times


def run(window_class: type[MPI.Win], comm: MPI.Intracomm) -> Share:
    counter, one, ticket = np.zeros(1, np.int64), np.ones(1, np.int64), np.zeros(1, np.int64)
    win = window_class.Create(counter, counter.itemsize, comm=comm)
    strips, waited = {}, 0.0
    win.Lock_all()
    while True:
        begin = MPI.Wtime()
        win.Fetch_and_op(one, ticket, 0)
        win.Flush(0)
        waited += MPI.Wtime() - begin
        strip = int(ticket[0])
        if strip >= STRIPS:
            break
        strips[strip] = escape_times(strip)
    win.Unlock_all()
    win.Free()
    return Share(strips, waited)


def check(share: Share, comm: MPI.Intracomm) -> None:
    drawn = sorted(strip for strips in comm.allgather(list(share.strips)) for strip in strips)
    np.testing.assert_array_equal(drawn, np.arange(STRIPS))
    for strip, times in share.strips.items():
        np.testing.assert_array_equal(times, escape_times(strip))


def main() -> None:
    world = MPI.COMM_WORLD
    for name, window_class in (("MPI.Win", MPI.Win), ("osc_rdma.Win", osc_rdma.Win)):
        world.Barrier()
        begin = MPI.Wtime()
        share = run(window_class, world)
        elapsed = MPI.Wtime() - begin
        check(share, world)
        counts, waited = world.gather(len(share.strips)), world.allreduce(share.waited, MPI.MAX)
        if world.rank == 0:
            print(f"{name:13}{elapsed:6.3f} s, up to {1e3 * waited:5.1f} ms of it waiting; strips per rank: {counts}")
    if world.rank == 0:
        print("load balancing: each strip was drawn once and matches NumPy")


if __name__ == "__main__":
    main()
