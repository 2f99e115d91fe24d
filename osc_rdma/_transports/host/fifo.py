"""`fifo`: active messages through shared rings, served by the target's agent. It reaches any memory of a host."""

from __future__ import annotations

import functools

from osc_rdma._system import wait
from osc_rdma._team.agreement import agree, gather
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import Atomics, Capabilities, Reach
from osc_rdma._transports.messages.active_messages import ActiveMessages
from osc_rdma._transports.messages.link import Link
from osc_rdma._transports.messages.port import SlotClaim
from osc_rdma._transports.messages.served import Served


class Fifo(Served):
    name = "fifo"
    priority = 70
    capabilities = Capabilities(Reach.HOST, Atomics.PROCESSOR, applies=True)

    def set_up(self) -> str | None:
        team = self.team
        reason = team.why_files_are_closed()
        if not reason:
            ports = gather(team.comm, agree(team.comm, self.start_agent))
            self._ports = {rank: ports[2 * rank : 2 * rank + 2] for rank in team.neighbours}
        return reason

    def endpoint(self, rank: int) -> Endpoint:
        return ActiveMessages(self, rank, functools.partial(self._link, rank), 1)

    def _link(self, rank: int, lane: int) -> Link:
        team = self.team
        connections = team.process(rank).connections
        if self.name not in connections:
            try:
                claim = SlotClaim(team.addresses[rank].open, *self._ports[rank])
                wait.until(claim.is_open, team, rank)
                connections.setdefault(self.name, Link.over_rings(claim))  # another thread may have been quicker
            except (OSError, MemoryError) as error:
                raise team.unreachable(rank, error) from None
        link: Link = connections[self.name]
        return link
