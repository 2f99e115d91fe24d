"""The steps of making a window that need more than its one all-gather. All of them are collective."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from mpi4py import MPI

from osc_rdma._memory import capacity
from osc_rdma._system.errors import Error
from osc_rdma._transports import selection, shm
from osc_rdma._transports.aligned import Aligned
from osc_rdma._transports.base import Transport
from osc_rdma._transports.carrier import CONTROL, DATA, Carrier
from osc_rdma._transports.mpi import Mpi, open_mpi
from osc_rdma._transports.mpi.carrier import NativeCarrier
from osc_rdma._transports.team import Team, agree
from osc_rdma._window import hints
from osc_rdma._window.records import Home
from osc_rdma._window.state import State


def refuse(state: State, comm: MPI.Intracomm, failure: Exception | None) -> NoReturn:
    """A rank has failed, or the ranks' terms differ. `failure` is this rank's."""

    def fail() -> None:
        if failure:
            raise failure

    agree(comm, fail)
    if len(set(comm.allgather(state.flavor))) > 1:
        raise Error(MPI.ERR_RMA_FLAVOR, "the ranks are making windows of different flavors")
    settings = comm.allgather(state.hints.shared)
    for transports in dict.fromkeys(setting.transports for setting in settings):
        selection.named(state.team, transports)
    other = next(rank for rank, setting in enumerate(settings) if setting != settings[0])
    raise Error(MPI.ERR_INFO_VALUE, f"the hints differ: rank 0 has {settings[0]}, rank {other} has {settings[other]}")


def allocate_shared(state: State, comm: MPI.Intracomm) -> None:
    team = state.team
    reason = "they are on several hosts" if team.spans_hosts else shm.why_unmappable(team)
    if reason:
        raise Error(MPI.ERR_RMA_SHARED, f"the ranks cannot share memory: {reason}")
    if all(state.records.column("apart")):
        return _exchange_after(state, comm, lambda: state.allocate(state.memory.size))
    sizes, alignment = state.records.column("size"), max(state.records.column("alignment"))
    if state.hints.apart or state.hints.alignment != alignment:
        state.hints = state.hints.updated({hints.NONCONTIGUOUS: "false", hints.ALIGNMENT: str(alignment)})

    # Rank 0 allocates for all, and each of the others pins its part.
    def allocate() -> None:
        if team.rank == 0:
            state.allocate(sum(sizes))

    def take_part() -> tuple[int, int]:
        address = state.records.of(0).address + sum(sizes[: team.rank])
        if team.rank:
            state.memory = state.pinned_view(0, address, sizes[team.rank])
        return 0, address - state.memory.address

    _exchange_after(state, comm, allocate)
    _exchange_after(state, comm, take_part)


def _exchange_after(state: State, comm: MPI.Intracomm, step: Callable[[], tuple[int, int] | None]) -> None:
    """`step` changes the memory, and may return its new home and its shift there."""
    failure = home = None
    try:
        home = step()
    except Exception as error:
        failure = error
    failure = state.exchange(comm, failure, *home or (Home.OWN, 0))
    if not state.records.agreed:
        refuse(state, comm, failure)


def reserve_large(state: State, comm: MPI.Intracomm) -> None:
    sizes = state.records.column("size")
    agree(comm, lambda: capacity.require(sum(sizes[rank] for rank in state.team.neighbours)))
    agree(comm, lambda: bool(state.block and state.block.reserve()))


def set_up_transports(state: State) -> None:
    team, plan = state.team, state.choice.plan
    if (transport := plan.carrier) is None:
        agree(team.comm, lambda: selection.connect_all(team, plan))
        return

    def construct() -> None:
        state.carrier = _carrier(team, transport)

    def expose(column: str, role: int, address: int, size: int) -> None:
        state.records.set_column(column, agree(team.comm, lambda: carrier.expose(role, address, size)))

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
