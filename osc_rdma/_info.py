"""`python -m osc_rdma --info`: versions, the transport for each peer and kind of memory, and what was ruled out."""

from __future__ import annotations

import itertools
import platform
import sys

import mpi4py
import numpy as np
from mpi4py import MPI

from osc_rdma._team.team import Team
from osc_rdma._transports import selection
from osc_rdma._transports.cuda import Cuda
from osc_rdma._window import creation


def report(version: str) -> None:
    comm = MPI.COMM_WORLD
    try:
        team = Team.of(comm)
        setting = creation.hints_of(MPI.INFO_NULL).shared.transports
        plans = [selection.choose(team, setting, private, optional=True) for private in (False, True)]
        routes = comm.gather(_routes(team, *plans))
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
    used = {name for plan in plans for name in plan.names} | ({Cuda.name} if plans[1].ipc else set())
    for name in selection.known(team):
        if name not in used:
            reason = plans[1].ruled_out.get(name) or "not needed: a transport of higher priority reaches every peer"
            print(f"{name}: ruled out: {reason}")


def _routes(team: Team, shareable: selection.Plan, ordinary: selection.Plan) -> list[str]:
    lines = []
    for route, group in itertools.groupby(range(team.size), lambda rank: _route(team, shareable, ordinary, rank)):
        first, *others = group
        lines.append(f"to {f'ranks {first}-{others[-1]}' if others else f'rank {first}'}: {route}")
    return lines


def _route(team: Team, shareable: selection.Plan, ordinary: selection.Plan, rank: int) -> str:
    def names(plan: selection.Plan, mappable: bool) -> str:
        if plan.carrier:
            maps = plan.maps and team.is_near(rank) and (mappable or rank == team.rank)
            return f"shm, with atomics by {plan.carrier.name}" if maps else plan.carrier.name
        if rank == team.rank or (mappable and plan.maps and team.is_near(rank)):
            return "shm"
        found = selection.endpoints(team, plan, None, rank, True)
        denied = " (this peer denies cma)" if plan.cma and team.is_near(rank) and not found[1] else ""
        return (" and ".join(each.name for each in found if each) or "nothing") + denied

    device = "; device memory by cuda" if ordinary.ipc and team.is_near(rank) else ""
    return f"shareable memory by {names(shareable, True)}; ordinary memory by {names(ordinary, False)}{device}"
