"""`shm`: loads and stores on shareable memory that peers of a host map."""

from __future__ import annotations

import os

from osc_rdma._team.address import Address
from osc_rdma._team.team import Team
from osc_rdma._transports.base import Transport


class Shm(Transport):
    name = "shm"
    priority = 100

    @classmethod
    def _set_up(cls, team: Team) -> str | None:
        return why_unmappable(team)


def why_unmappable(team: Team) -> str | None:
    """Collective. Why the ranks of a host can't map each other's heaps; None if they can."""
    if why_unmappable not in team.cache:
        team.cache[why_unmappable] = team.probe_neighbours(lambda rank: _probe(team.addresses[rank]))
    reason: str | None = team.cache[why_unmappable]
    return reason


def _probe(address: Address) -> None:
    os.close(address.open(address.heap_descriptor, address.heap_inode))
