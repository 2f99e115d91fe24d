"""mpi4py's own window class, which `install` hides."""

from __future__ import annotations

from mpi4py import MPI

NativeWin: type[MPI.Win] = next(kind for kind in MPI.Win.__mro__ if kind.__module__ == "mpi4py.MPI")

#: Its methods that begin a transfer.
OPERATIONS = (
    "Put Get Accumulate Get_accumulate Fetch_and_op Compare_and_swap Rput Rget Raccumulate Rget_accumulate".split()
)
