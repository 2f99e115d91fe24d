"""`cma`: single-copy puts and gets on any memory of a host, by cross-memory attach. It has no atomics."""

from __future__ import annotations

import ctypes

from osc_rdma._system import settings
from osc_rdma._team.agreement import agree
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.host import cross_memory
from osc_rdma._transports.host.neighbour import NeighbourEndpoint
from osc_rdma._transports.interface import Capabilities, Reach, Transport

_PR_SET_PTRACER, _ANY_PROCESS = 0x59616D61, ctypes.c_ulong(-1)


class Cma(Transport):
    name = "cma"
    priority = 80
    capabilities = Capabilities(Reach.HOST)

    def set_up(self) -> str | None:
        agree(self.team.comm, _allow_ptrace_if_asked)
        return self.team.probe_neighbours(self.endpoint)

    def endpoint(self, rank: int) -> Endpoint:
        return self.take_in(rank, None)

    def take_in(self, rank: int, messages: Endpoint | None) -> Endpoint:
        """It probes for each window anew: a process may stop being dumpable."""
        address = self.team.addresses[rank]
        if address.pid_namespace != self.team.addresses[self.team.rank].pid_namespace:
            raise ProcessLookupError("it is in another PID namespace")
        cross_memory.probe(address.pid, address.nonce_address, address.nonce)
        return NeighbourEndpoint(self, rank, address.pid, messages)


def _allow_ptrace_if_asked() -> None:
    if settings.allows_ptrace():
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, _ANY_PROCESS, 0, 0, 0)  # fails, harmlessly, where there is no Yama
