"""How the collective calls of a domain's clients begin."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence

from mpi4py import MPI

from osc_rdma._core import dropped
from osc_rdma._system.errors import Error, wrong_type
from osc_rdma._team.agreement import gather
from osc_rdma._team.collectives import together


def require_communicator(comm: MPI.Intracomm) -> None:
    if not isinstance(comm, MPI.Intracomm):
        raise wrong_type("comm", MPI.Intracomm, comm)
    if not comm:
        raise Error(MPI.ERR_COMM, "the communicator is null")


def require_job(comm: MPI.Intracomm) -> None:
    """PyTorch's launchers start processes that MPI doesn't know of, so each takes itself for the whole job."""
    require_communicator(comm)
    count = os.environ.get("WORLD_SIZE", "") if comm == MPI.COMM_WORLD and comm.size == 1 else ""
    if count.isdecimal() and int(count) > 1 and ("RANK" in os.environ or "LOCAL_RANK" in os.environ):
        raise Error(
            MPI.ERR_COMM,
            f"torchrun or its like has started {int(count)} processes, but each is alone in its MPI.COMM_WORLD: "
            f"start the job with `mpiexec -n {int(count)} python -m osc_rdma --torchrun ...` or srun, "
            "or pass MPI.COMM_SELF to work alone",
        )


@contextlib.contextmanager
def collective_call(comm: MPI.Intracomm) -> Iterator[None]:
    """Collective: `together`, for a call that may take memory. What all ranks have dropped is freed first."""
    require_job(comm)
    with together(comm):
        dropped.Reclaiming(lambda row: functools.partial(gather, comm, row)).finish()
        yield


def require_equal(what: str, values: Sequence[object]) -> None:
    """`values` has one for each rank."""
    for rank, value in enumerate(values):
        if value != values[0]:
            raise ValueError(f"{what} must be the same on all ranks: rank 0 has {values[0]}, rank {rank} has {value}")
