"""`mpi`: mpi4py's own one-sided primitives. It reaches whatever the MPI reaches."""

from __future__ import annotations

import functools
from pathlib import Path

from mpi4py import MPI

from osc_rdma._transports.base import Transport

NativeWin: type[MPI.Win] = next(kind for kind in MPI.Win.__mro__ if kind.__module__ == "mpi4py.MPI")
RDMA_PRIORITY = 40  # above `tcp`


@functools.cache
def has_rdma_device() -> bool:
    return any(any(Path("/sys/class", kind).glob("*")) for kind in ("infiniband", "cxi"))


class Mpi(Transport):
    name = "mpi"
    priority = RDMA_PRIORITY if has_rdma_device() else 10
