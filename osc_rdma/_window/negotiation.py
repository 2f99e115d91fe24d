"""The steps of making a window that need more than its one all-gather. All of them are collective."""

from __future__ import annotations

import functools
from typing import NoReturn

from mpi4py import MPI

from osc_rdma._memory import capacity
from osc_rdma._system import limits
from osc_rdma._system.errors import Error
from osc_rdma._team import collectives
from osc_rdma._team.agreement import agree, gather, gather_values, raise_together
from osc_rdma._team.team import Team
from osc_rdma._transports import selection
from osc_rdma._transports.aligned import Aligned
from osc_rdma._transports.base import Transport
from osc_rdma._transports.carrier import CONTROL, DATA, Carrier
from osc_rdma._transports.mpi import Mpi, open_mpi
from osc_rdma._transports.mpi.carrier import NativeCarrier
from osc_rdma._window import choice, shared
from osc_rdma._window.state import State

_SPARE_ADDRESS_SPACE = 16 << 20  # for the control blocks, and whatever else a first contact maps


def negotiate(state: State, comm: MPI.Intracomm, failure: Exception | None) -> None:
    """Signals are deferred. `failure` is this rank's."""
    _confirm(state, comm)
    if state.records.agreed and state.flavor == MPI.WIN_FLAVOR_SHARED:
        failure = shared.allocate(state, comm)
    if not state.records.agreed:
        _refuse(state, comm, failure)
    private = state.records.any_private
    if state.records.large and state.flavor == MPI.WIN_FLAVOR_ALLOCATE:
        state.maps_memory = agree(comm, functools.partial(_check_memory, state))
        private = collectives.lowest_rank(comm, not state.maps_memory) >= 0
    dynamic = state.flavor == MPI.WIN_FLAVOR_DYNAMIC
    state.choice = choice.choose(state.team, state.hints, private, dynamic)
    if state.choice.negotiates:
        _set_up_transports(state)
    if state.choice.gated and state.team.spans_hosts:
        agree(comm, state.serve_gate)  # on every rank, before one of another host can lock


def _confirm(state: State, comm: MPI.Intracomm) -> None:
    """Raise if a rank has abandoned the window."""
    if state.records.lacks_comm:
        collectives.confirm(comm)
        state.team.renew_comm(comm)
    elif (rank := collectives.Exchange(state.team, state.number, False).wait()) >= 0:
        raise collectives.interrupted(rank)


def _refuse(state: State, comm: MPI.Intracomm, failure: Exception | None) -> NoReturn:
    """A rank has failed, or the ranks' terms differ."""
    raise_together(comm, failure)
    if len(set(gather(comm, [state.flavor]))) > 1:
        raise Error(MPI.ERR_RMA_FLAVOR, "the ranks are making windows of different flavors")
    settings = gather_values(comm, state.hints.shared).by_first_rank()
    for setting in settings.values():
        selection.named(state.team, setting.transports)
    other = next(rank for rank, setting in settings.items() if setting != settings[0])
    raise Error(MPI.ERR_INFO_VALUE, f"the hints differ: rank 0 has {settings[0]}, rank {other} has {settings[other]}")


def _check_memory(state: State) -> bool:
    """Raise if the memory could not be filled. Return whether this rank has the address space for its neighbours'."""
    sizes, addresses = state.records.column("size"), state.team.addresses
    cgroup = addresses[state.team.rank].cgroup
    in_cgroup = [rank for rank, address in addresses.items() if address.cgroup == cgroup]
    on_host = sum(sizes[rank] for rank in addresses)
    capacity.require(on_host, sum(sizes[rank] for rank in in_cgroup))
    return limits.has_address_space(on_host - state.memory.size + _SPARE_ADDRESS_SPACE)


def _set_up_transports(state: State) -> None:
    team, plan = state.team, state.choice.plan
    if (transport := plan.carrier) is None:
        agree(team.comm, lambda: selection.connect_all(team, plan))
        return

    def construct() -> None:
        state.carrier = _carrier(team, transport)

    def expose(column: str, role: int, address: int, size: int) -> None:
        key = agree(team.comm, lambda: carrier.expose(role, address, size))
        state.records.set_column(column, gather(team.comm, [key]))

    agree(team.comm, construct)
    assert state.carrier
    carrier = state.carrier
    expose("control_key", CONTROL, state.control.address, state.control.size)
    if state.flavor == MPI.WIN_FLAVOR_DYNAMIC:
        agree(team.comm, carrier.open_regions)
        state.records.set_column("key", [0] * team.size)
    else:
        expose("key", DATA, state.memory.address, state.host_size)


def _carrier(team: Team, transport: type[Transport]) -> Carrier:
    if transport is not Mpi:
        return Aligned(transport(team.comm), team)
    return open_mpi.carrier(team) if open_mpi.is_beneath() else NativeCarrier(team)
