"""`mpi`: mpi4py's own one-sided primitives. It reaches whatever the MPI reaches."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from mpi4py import MPI

from osc_rdma._team.collectives import lowest_rank
from osc_rdma._transports.interface import Atomics, Capabilities, Reach, Transport
from osc_rdma._transports.mpi import open_mpi
from osc_rdma._transports.mpi.windows import NativeWindows, has_rdma_device


class Mpi(Transport):
    name = "mpi"
    priority = 40 if has_rdma_device() else 10  # with a device, above `tcp`
    capabilities = Capabilities(Reach.ANY, Atomics.OWN, accumulates=True, needs_target=True)

    def set_up(self) -> str | None:
        all_have_rdma = lowest_rank(self.team.comm, not has_rdma_device()) < 0
        # On one host, Open MPI 4 crashes in a swap of 4 or 8 bytes at the rank itself.
        narrow = open_mpi.is_beneath() and MPI.get_vendor()[1] < (5,) and not self.team.spans_hosts
        self.capabilities = dataclasses.replace(
            self.capabilities, prefers_accumulates=all_have_rdma, narrow_swap=narrow
        )
        return None

    def open(self, window: int, ruled_out: Collection[str]) -> Transport:
        return open_mpi.Windows(self) if open_mpi.is_beneath() else NativeWindows(self)
