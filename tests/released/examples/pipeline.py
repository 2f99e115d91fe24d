"""A pipeline with notified puts: each rank is a stage that transforms frames and hands them to the next.

    mpiexec -n 4 python examples/pipeline.py

A stage's window is a ring of slots. Each slot has a counter that says when it is filled, and one more counter holds
the credits that the next stage returns as it empties its own slots.
"""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

FRAMES = 200
LENGTH = 1024
SLOTS = 4
CREDITS = SLOTS  # the counter after those of the slots


def source(number: int) -> NDArray[np.float64]:
    return np.sin(number + np.arange(LENGTH))


def stage(rank: int, frame: NDArray[np.float64]) -> NDArray[np.float64]:
    return (frame + np.roll(frame, rank + 1)) / 2


def run(comm: MPI.Intracomm) -> list[NDArray[np.float64]]:
    """Return the finished frames on the last rank, and none on the others."""
    rank, finished = comm.rank, []
    slots = osc_rdma.empty((SLOTS, LENGTH))
    win = osc_rdma.Win.Create(slots, slots[0].nbytes, comm=comm)
    win.Set_num_notify(SLOTS + 1)
    win.Lock_all()
    for number in range(FRAMES):
        lap, slot = divmod(number, SLOTS)
        if rank == 0:
            frame = stage(rank, source(number))
        else:
            win.Wait_notify(slot, lap + 1)
            frame = stage(rank, slots[slot])
            win.Put_notify(b"", rank - 1, notification_idx=CREDITS)
        if rank == comm.size - 1:
            finished.append(frame)
        else:
            win.Wait_notify(CREDITS, number + 1 - SLOTS)
            win.Put_notify(frame, rank + 1, slot, notification_idx=slot)
    win.Unlock_all()
    win.Free()
    return finished


def check(finished: list[NDArray[np.float64]], comm: MPI.Intracomm) -> None:
    if comm.rank == comm.size - 1:
        expected = [source(number) for number in range(FRAMES)]
        for rank in range(comm.size):
            expected = [stage(rank, frame) for frame in expected]
        np.testing.assert_array_equal(finished, expected)


def main() -> None:
    world = MPI.COMM_WORLD
    check(run(world), world)
    world.Barrier()
    if world.rank == 0:
        print(f"pipeline: {FRAMES} frames passed {world.size} stages and match NumPy")


if __name__ == "__main__":
    main()
