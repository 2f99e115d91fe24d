"""`mpi`: mpi4py's own one-sided primitives. It reaches whatever the MPI reaches."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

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
        self.capabilities = dataclasses.replace(self.capabilities, prefers_accumulates=all_have_rdma)
        return None

    def open(self, window: int, ruled_out: Collection[str]) -> Transport:
        return open_mpi.Windows(self) if open_mpi.is_beneath() else NativeWindows(self)
