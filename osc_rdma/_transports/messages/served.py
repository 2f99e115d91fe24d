"""What the transports of active messages have in common: one agent serves them all, from one table of exposures."""

from __future__ import annotations

import functools

from osc_rdma._system import processors, settings
from osc_rdma._transports.interface import Memory, Registration, Role, Transport
from osc_rdma._transports.messages import agent, exposures

_ROLES = {
    Role.CONTROL: exposures.Role.WORDS,
    Role.COUNTERS: exposures.Role.WORDS,
    Role.DATA: exposures.Role.MEMORY,
    Role.REGIONS: exposures.Role.REGIONS,
}


class Served(Transport):
    def start_agent(self) -> tuple[int, int]:
        team = self.team
        return agent.start(settings.agent_nice(), processors.allowed(), len(team.neighbours), team.oversubscribed)

    def register(self, memory: Memory) -> Registration:
        key = exposures.expose(_ROLES[memory.role], memory.address, memory.size, memory.control)
        return Registration(key, functools.partial(exposures.withdraw, key))

    def serve_gate(self, control: Registration, address: int) -> None:
        exposures.redirect_gate(control.key, address)
