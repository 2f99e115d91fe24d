"""`shm`: loads and stores on shareable memory that peers of a host map."""

from __future__ import annotations

import os

from osc_rdma._transports.base import Transport
from osc_rdma._transports.team import Team


class Shm(Transport):
    name = "shm"
    priority = 100

    @classmethod
    def _set_up(cls, team: Team) -> str | None:
        return why_unmappable(team)


def why_unmappable(team: Team) -> str | None:
    """Collective. Why the ranks of a host can't map each other's heaps; None if they can."""
    if why_unmappable not in team.cache:
        team.cache[why_unmappable] = team.probe_neighbours(lambda rank: os.close(team.process(rank).heap.open()))
    reason: str | None = team.cache[why_unmappable]
    return reason
