"""`cma`: single-copy puts and gets on any memory of a host, by cross-memory attach. It has no atomics."""

from __future__ import annotations

import ctypes

from osc_rdma._system import settings
from osc_rdma._team.agreement import agree
from osc_rdma._team.team import Team
from osc_rdma._transports import cross_memory
from osc_rdma._transports.base import Transport
from osc_rdma._transports.endpoint import Endpoint

_PR_SET_PTRACER, _ANY_PROCESS = 0x59616D61, ctypes.c_ulong(-1)


class Cma(Transport):
    name = "cma"
    priority = 80

    @classmethod
    def _set_up(cls, team: Team) -> str | None:
        agree(team.comm, _allow_ptrace_if_asked)
        return team.probe_neighbours(lambda rank: _probe(team, rank))


def endpoint(team: Team, rank: int) -> Endpoint:
    """Raises OSError if this peer denies access."""
    _probe(team, rank)
    return cross_memory.CrossMemoryEndpoint(rank, team.addresses[rank].pid)


def _probe(team: Team, rank: int) -> None:
    """For each window anew: a process may stop being dumpable."""
    address = team.addresses[rank]
    if address.pid_namespace != team.addresses[team.rank].pid_namespace:
        raise ProcessLookupError("it is in another PID namespace")
    cross_memory.probe(address.pid, address.nonce_address, address.nonce)


def _allow_ptrace_if_asked() -> None:
    if settings.allows_ptrace():
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, _ANY_PROCESS, 0, 0, 0)  # fails, harmlessly, where there is no Yama
