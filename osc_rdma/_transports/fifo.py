"""`fifo`: messages through shared rings, served by the target's agent. It reaches any memory of a host."""

from __future__ import annotations

import functools

from osc_rdma._system import processors, settings, wait
from osc_rdma._team.agreement import agree, gather
from osc_rdma._team.team import Team
from osc_rdma._transports import shm
from osc_rdma._transports.base import Transport
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.messages import agent
from osc_rdma._transports.messages.link import Link
from osc_rdma._transports.messages.messenger import Messenger
from osc_rdma._transports.messages.port import Claim
from osc_rdma._transports.messages.pulling import PullingMessenger


class Fifo(Transport):
    name = "fifo"
    priority = 70

    @classmethod
    def _set_up(cls, team: Team) -> str | None:
        reason = shm.why_unmappable(team)
        if not reason:
            ports = gather(team.comm, agree(team.comm, functools.partial(start_agent, team)))
            team.cache[Fifo] = {rank: ports[2 * rank : 2 * rank + 2] for rank in team.neighbours}
        return reason


def start_agent(team: Team) -> tuple[int, int]:
    return agent.start(settings.agent_nice(), processors.allowed(), len(team.neighbours), team.crowded)


def endpoint(team: Team, rank: int, may_pull: bool) -> Endpoint:
    kind = PullingMessenger if may_pull else Messenger
    return kind(Fifo.name, rank, team, functools.partial(_link, team, rank), 1)


def _link(team: Team, rank: int, lane: int) -> Link:
    connections = team.process(rank).connections
    if Fifo.name not in connections:
        try:
            claim = Claim(team.addresses[rank].open, *team.cache[Fifo][rank])
            wait.until(claim.is_open, team, rank)
            connections.setdefault(Fifo.name, Link.over_rings(claim))  # another thread may have been quicker
        except (OSError, MemoryError) as error:
            raise team.unreachable(rank, error) from None
    link: Link = connections[Fifo.name]
    return link
