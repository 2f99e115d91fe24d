"""`fifo`: messages through shared rings, served by the target's agent. It reaches any memory of a host."""

from __future__ import annotations

import functools
import os

from osc_rdma._system import settings
from osc_rdma._transports import shm
from osc_rdma._transports.base import Transport
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.messages import agent
from osc_rdma._transports.messages.link import Link
from osc_rdma._transports.messages.messenger import Messenger
from osc_rdma._transports.messages.pulling import PullingMessenger
from osc_rdma._transports.team import Team, agree


class Fifo(Transport):
    name = "fifo"
    priority = 70

    @classmethod
    def _set_up(cls, team: Team) -> str | None:
        reason = shm.why_unmappable(team)
        if not reason:
            team.cache[Fifo] = agree(team.comm, functools.partial(start_agent, team))
        return reason


def start_agent(team: Team) -> int:
    return agent.start(settings.agent_nice(), len(team.neighbours), team.crowded)


def endpoint(team: Team, rank: int, may_pull: bool) -> Endpoint:
    kind = PullingMessenger if may_pull else Messenger
    return kind(Fifo.name, rank, team, functools.partial(_link, team, rank), 1)


def _link(team: Team, rank: int, lane: int) -> Link:
    process, port = team.process(rank), team.cache[Fifo][rank]

    def open_pipe(descriptor: int) -> int:
        # Also for reading, so that a write never raises SIGPIPE.
        return os.open(f"/proc/{process.card.pid}/fd/{descriptor}", os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC)

    with process.lock:
        try:
            process.rings = process.rings or Link.over_rings(port + process.heap.shift(port), open_pipe)
        except (OSError, MemoryError) as error:
            raise team.unreachable(rank, error) from None
        return process.rings
