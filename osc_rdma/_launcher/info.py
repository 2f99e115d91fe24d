"""`python -m osc_rdma --info`: versions, the transport for each peer and kind of memory, and what was ruled out."""

from __future__ import annotations

import itertools
import platform
import sys

import mpi4py
import numpy as np
from mpi4py import MPI

from osc_rdma._team.team import Team
from osc_rdma._transports.plan import Plan
from osc_rdma._transports.selection import Selection
from osc_rdma._window import creation

_NOT_NEEDED = "not needed: a transport of higher priority reaches every peer"


def report(version: str) -> None:
    comm = MPI.COMM_WORLD
    try:
        team = Team.of(comm)
        selection, settings = Selection.of(team), creation.hints_of(MPI.INFO_NULL).settings
        plans = [selection.plan(settings, ordinary, optional=True) for ordinary in (False, True)]
        devices, ruled_out = plans[1].devices, plans[1].ruled_out
        if devices.name not in ruled_out and (failure := selection.failure_of(devices)):
            ruled_out[devices.name] = failure
        used = {name for plan in plans for name in plan.names} | ({devices.name} - set(ruled_out))
        remarks = {name: transport.remark() for name, transport in selection.transports.items()}
        own = [f"{name}: {remark}" for name, remark in remarks.items() if remark and name in used]
        routes = comm.gather(_routes(team, *plans) + own)
        all_remarks = comm.gather(remarks) or []
    except MPI.Exception as error:
        sys.exit(f"osc_rdma: {error}" if comm.rank == 0 else 1)
    if routes is None:
        return
    library = " ".join(MPI.Get_library_version().splitlines()[0].split()).strip("\0")
    print(f"osc_rdma {version}, mpi4py {mpi4py.__version__}, NumPy {np.__version__}, ", end="")
    print(f"Python {platform.python_version()}\n{library}\n{team.size} ranks on {len(team.hosts.values)} host(s)\n")
    for rank, lines in enumerate(routes):
        print(f"rank {rank} on {team.hosts[rank].partition('/')[0]}", *lines, sep="\n  ")
    print()
    for name in selection.verdicts:
        if name not in used:
            # One host without a card keeps all from using theirs.
            remarked = ((rank, each[name]) for rank, each in enumerate(all_remarks) if each.get(name))
            rank, remark = next(remarked, (0, ""))
            reason = plans[1].ruled_out.get(name) or (f"on rank {rank}, {remark}" if rank else remark) or _NOT_NEEDED
            print(f"{name}: ruled out: {reason}")


def _routes(team: Team, shareable: Plan, ordinary: Plan) -> list[str]:
    lines = []
    for route, group in itertools.groupby(range(team.size), lambda rank: _route(team, shareable, ordinary, rank)):
        first, *others = group
        lines.append(f"to {f'ranks {first}-{others[-1]}' if others else f'rank {first}'}: {route}")
    return lines


def _route(team: Team, shareable: Plan, ordinary: Plan, rank: int) -> str:
    def names(plan: Plan, mappable: bool) -> str:
        mapped = plan.maps_rank(rank) and (mappable or rank == team.rank)
        if plan.atomic_domain:
            name = plan.atomic_domain.name
            return f"{plan.local.name}, with atomics by {name}" if mapped else name
        if mapped:
            return plan.local.name
        endpoint = plan.endpoint(rank, wants_immediate=True)
        found = [row[0] for row in endpoint.statistics()] if endpoint else []
        text = " and ".join(found) or "nothing"
        if plan.immediate and team.is_near(rank) and plan.immediate.name not in found:
            return f"{text} (this peer denies {plan.immediate.name})"
        return text

    maps_devices = ordinary.devices.name not in ordinary.ruled_out and team.is_near(rank)
    device = f"; device memory by {ordinary.devices.name}" if maps_devices else ""
    return f"shareable memory by {names(shareable, True)}; ordinary memory by {names(ordinary, False)}{device}"
