"""`mpi`: mpi4py's own one-sided primitives. It reaches whatever the MPI reaches."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from mpi4py import MPI

from osc_rdma._team.collectives import lowest_rank
from osc_rdma._transports.interface import Atomics, Capabilities, Reach, Transport
from osc_rdma._transports.mpi import open_mpi
from osc_rdma._transports.mpi.windows import NativeWindows


class Mpi(Transport):
    name = "mpi"
    priority = 10  # the last resort: it needs the target's help, and has the faults of the MPI beneath
    capabilities = Capabilities(Reach.ANY, Atomics.OWN, accumulates=True, needs_target=True)
    _may_use_rxd = False  # on any rank

    def set_up(self) -> str | None:
        self._may_use_rxd = lowest_rank(self.team.comm, open_mpi.may_use_rxd()) >= 0
        # On one host, Open MPI 4 crashes in a swap of 4 or 8 bytes at the rank itself.
        narrow = open_mpi.is_beneath() and MPI.get_vendor()[1] < (5,) and not self.team.spans_hosts
        self.capabilities = dataclasses.replace(self.capabilities, narrow_swap=narrow)
        return None

    def open(self, window: int, ruled_out: Collection[str]) -> Transport:
        return open_mpi.Windows(self, self._may_use_rxd) if open_mpi.is_beneath() else NativeWindows(self)
