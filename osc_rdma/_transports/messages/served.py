"""What the transports of active messages have in common: one agent serves them all, from one table of exposures."""

from __future__ import annotations

import threading

from osc_rdma._system import processors, settings
from osc_rdma._transports.interface import Registration, Transport
from osc_rdma._transports.messages import agent, exposures

_starting = threading.RLock()  # threads may make their first windows at once, on different communicators


class Served(Transport):
    register = staticmethod(exposures.register)

    def start_agent(self) -> tuple[int, int]:
        team = self.team
        with _starting:
            return agent.start(settings.agent_nice(), processors.allowed(), len(team.neighbours), team.oversubscribed)

    def serve_host_lock(self, control: Registration, address: int) -> None:
        exposures.redirect_host_lock(control.key, address)
