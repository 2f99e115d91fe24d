"""One rank raises while the other waits for it in a fence."""

from mpi4py import MPI

win = MPI.Win.Allocate(8, comm=MPI.COMM_WORLD)
if win.group_rank == 1:
    raise RuntimeError(f"rank {win.group_rank} gives up")
win.Fence()
