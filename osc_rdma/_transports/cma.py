"""`cma`: single-copy puts and gets on any memory of a host, by cross-memory attach. It has no atomics."""

from __future__ import annotations

import ctypes
import functools

from osc_rdma._system import settings
from osc_rdma._transports import cross_memory
from osc_rdma._transports.base import Transport
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.team import Card, Team, agree

_PR_SET_PTRACER, _ANY_PROCESS = 0x59616D61, ctypes.c_ulong(-1)


class Cma(Transport):
    name = "cma"
    priority = 80

    @classmethod
    def _set_up(cls, team: Team) -> str | None:
        agree(team.comm, _allow_ptrace_if_asked)
        return team.probe_neighbours(lambda rank: _probe(team.cards[rank]))


def endpoint(team: Team, rank: int) -> Endpoint:
    """Raises OSError if this peer denies access."""
    _probe(team.cards[rank])
    return cross_memory.CrossMemoryEndpoint(rank, team.cards[rank].pid)


@functools.cache
def _probe(card: Card) -> None:
    cross_memory.probe(card.pid, card.nonce_address, card.nonce)


def _allow_ptrace_if_asked() -> None:
    if settings.allows_ptrace():
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, _ANY_PROCESS, 0, 0, 0)  # fails, harmlessly, where there is no Yama
