"""Which transport carries what in a window. Every rank of a team has the same plan."""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
import zlib
from typing import NamedTuple

from osc_rdma._system import settings
from osc_rdma._team.team import Team
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import Atomics, Transport


class Settings(NamedTuple):
    """What a program may ask for. All ranks must agree on it."""

    transports: str
    accumulate: str
    connect: str
    checks_races: bool = False

    @classmethod
    def from_environment(cls) -> Settings:
        choices = settings.for_windows("accumulate"), settings.for_windows("connect")
        return cls(os.environ.get("OSC_RDMA_TRANSPORTS", ""), *choices, settings.checks_races())

    def digest(self) -> int:
        return zlib.crc32(str(self).encode())

    def __str__(self) -> str:
        hints = " ".join(f"osc_rdma_{key}={getattr(self, key)}" for key in ("transports", "accumulate", "connect"))
        return f"{hints} OSC_RDMA_CHECK=1" if self.checks_races else hints


class Accumulates(enum.Enum):
    IN_PLACE = "auto"  # on mapped memory, or by a target that applies them; else in fragments
    FRAGMENTS = "fragments"
    NATIVE = "native"  # by the atomic domain's own


@dataclasses.dataclass
class Plan:
    team: Team
    settings: Settings
    local: Transport  # names the loads and stores on mapped memory, this rank's own included
    devices: Transport
    ruled_out: dict[str, str]
    maps: bool = False  # peers of a host map each other's control blocks and shareable memory
    immediate: Transport | None = None  # copies large blocks on this host
    near: Transport | None = None  # takes to peers of this host what those two can't
    far: Transport | None = None  # takes everything to other hosts

    @functools.cached_property
    def keyed(self) -> Transport | None:
        """The transport with which a window registers its memory."""
        return self.far or self.near

    @functools.cached_property
    def atomic_domain(self) -> Transport | None:
        """The transport that takes all locks and accumulates, because its atomics are not the processor's."""
        return self.keyed if self.keyed and self.keyed.capabilities.atomics is Atomics.OWN else None

    @functools.cached_property
    def accumulates(self) -> Accumulates:
        asked = Accumulates(self.settings.accumulate)
        if not self.atomic_domain or asked is Accumulates.FRAGMENTS:
            return asked if asked is Accumulates.FRAGMENTS else Accumulates.IN_PLACE
        able = self.atomic_domain.capabilities
        return Accumulates.NATIVE if able.accumulates and asked is Accumulates.NATIVE else Accumulates.FRAGMENTS

    @functools.cached_property
    def has_host_locks(self) -> bool:
        """Whether each host has a host lock, for `Lock_all`: see locks.pyx."""
        return self.maps and not self.atomic_domain

    @functools.cached_property
    def serves_host_locks(self) -> bool:
        """Whether some rank's host lock lies in a neighbour's control block, and other hosts may ask it for that."""
        return self.has_host_locks and 1 < len(self.team.hosts.values) < self.team.size

    @functools.cached_property
    def needs_set_up(self) -> bool:
        """Whether each window has more to do than to exchange its records, and to serve its host locks."""
        return bool(self.atomic_domain) or self.settings.connect == "eager"

    @functools.cached_property
    def reaches_ordinary(self) -> bool:
        return len(self.team.neighbours) == 1 or bool(self.immediate or self.near)

    @functools.cached_property
    def names(self) -> list[str]:
        used = [self.maps and self.local, self.immediate, self.near, self.far]
        return list(dict.fromkeys(each.name for each in used if each))

    def opened(self, window: int) -> Plan:
        """Collective: this plan with the atomic domain's instance for one window."""
        assert self.atomic_domain
        instance = self.atomic_domain.open(window, self.ruled_out)
        return dataclasses.replace(self, near=instance, far=self.far and instance)

    def maps_rank(self, rank: int) -> bool:
        if rank == self.team.rank:
            return self.maps or not self.atomic_domain
        return self.maps and self.team.is_near(rank)

    def general(self, rank: int) -> Transport | None:
        """The transport that reaches all of a rank's host memory, if one is needed and allowed."""
        if rank == self.team.rank:
            return self.atomic_domain
        return self.near if self.team.is_near(rank) else self.far

    def endpoint(self, rank: int, wants_immediate: bool) -> Endpoint | None:
        """The one for a rank's host memory."""
        general = self.general(rank)
        endpoint = general.endpoint(rank) if general else None
        if self.immediate and wants_immediate and rank != self.team.rank and self.team.is_near(rank):
            try:
                return self.immediate.take_in(rank, endpoint)
            except OSError as error:
                if not general:
                    raise self.team.unreachable(rank, error) from None
        return endpoint
