"""`shm`: loads and stores on shareable memory that peers of a host map."""

from __future__ import annotations

from osc_rdma._memory.peer_heap import PeerSegment
from osc_rdma._transports.interface import Atomics, Capabilities, Reach, Transport


class Shm(Transport):
    name = "shm"
    priority = 100
    capabilities = Capabilities(Reach.HOST, Atomics.PROCESSOR, maps=True)

    def set_up(self) -> str | None:
        return self.team.why_files_are_closed()

    def map(self, rank: int, address: int) -> PeerSegment:
        return self.team.map(rank, address)
