"""What the transports of active messages have in common: one agent serves them all, from one table of exposures."""

from __future__ import annotations

from osc_rdma._system import processors, settings
from osc_rdma._transports.interface import Registration, Transport
from osc_rdma._transports.messages import agent, exposures


class Served(Transport):
    register = staticmethod(exposures.register)

    def start_agent(self) -> tuple[int, int]:
        team = self.team
        return agent.start(settings.agent_nice(), processors.allowed(), len(team.neighbours), team.oversubscribed)

    def serve_gate(self, control: Registration, address: int) -> None:
        exposures.redirect_gate(control.key, address)
