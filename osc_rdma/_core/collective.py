"""What the collective calls of a domain's clients check first."""

from __future__ import annotations

from collections.abc import Sequence

from mpi4py import MPI

from osc_rdma._system.errors import Error, wrong_type


def require_communicator(comm: MPI.Intracomm) -> None:
    if not isinstance(comm, MPI.Intracomm):
        raise wrong_type("comm", MPI.Intracomm, comm)
    if not comm:
        raise Error(MPI.ERR_COMM, "the communicator is null")


def require_equal(what: str, values: Sequence[object]) -> None:
    """`values` has one for each rank."""
    for rank, value in enumerate(values):
        if value != values[0]:
            raise ValueError(f"{what} must be the same on all ranks: rank 0 has {values[0]}, rank {rank} has {value}")
