"""What a window's hints come to on a team. The team remembers it, so that later windows work nothing out again."""

from __future__ import annotations

from typing import NamedTuple

from osc_rdma._protocol.peers import Accumulates
from osc_rdma._team.team import Team
from osc_rdma._transports import selection
from osc_rdma._transports.mpi import Mpi
from osc_rdma._window.hints import ACCUMULATE, TRANSPORTS, Hints

_ACCUMULATES = {"auto": Accumulates.IN_PLACE, "fragments": Accumulates.FRAGMENTS, "native": Accumulates.NATIVE}


class Choice(NamedTuple):
    plan: selection.Plan
    accumulates: Accumulates
    reaches_private: bool  # peers can reach memory that they can't map
    negotiates: bool  # each window has transports to set up
    gated: bool  # each host has a gate for its locks: see locks.pyx
    in_effect: dict[str, str]  # in place of the hints that were given


def earlier(team: Team, hints: Hints, private: bool, dynamic: bool) -> Choice | None:
    return team.cache.get((hints.shared, private, dynamic))


def choose(team: Team, hints: Hints, private: bool, dynamic: bool) -> Choice:
    """Collective. `private`: some rank's memory is not shareable."""
    key = (hints.shared, private, dynamic)
    choice: Choice = team.cache.get(key) or team.cache.setdefault(key, _work_out(team, hints, private, dynamic))
    return choice


def _work_out(team: Team, hints: Hints, private: bool, dynamic: bool) -> Choice:
    setting, accumulate, connect = hints.shared
    plan = selection.choose(team, setting, private or dynamic, dynamic)
    if accumulate != "fragments":
        native = plan.carrier is Mpi and (accumulate == "native" or plan.rdma)
        accumulate = "native" if native else "fragments" if plan.carrier else "auto"
    return Choice(
        plan,
        _ACCUMULATES[accumulate],
        reaches_private=len(team.neighbours) == 1 or plan.cma or plan.near is not None,
        negotiates=plan.carrier is not None or connect == "eager",
        gated=plan.maps and plan.carrier is None,
        in_effect={ACCUMULATE: accumulate, TRANSPORTS: ",".join(plan.names)},
    )
