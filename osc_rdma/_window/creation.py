"""Make a window. In the usual case that is one all-gather, which also tells every rank if one of them has failed."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

from mpi4py import MPI

from osc_rdma._memory import capacity, segments
from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.view import View
from osc_rdma._protocol import words
from osc_rdma._system.errors import Error, wrong_type
from osc_rdma._transports import selection, shm
from osc_rdma._transports.aligned import Aligned
from osc_rdma._transports.carrier import CONTROL, DATA, Carrier
from osc_rdma._transports.messages import exposures
from osc_rdma._transports.mpi import Mpi, open_mpi
from osc_rdma._transports.mpi.carrier import NativeCarrier
from osc_rdma._transports.team import Team, agree
from osc_rdma._window import arguments, hints
from osc_rdma._window.epochs import Window
from osc_rdma._window.state import DEVICE, PRIVATE, Record, State


def create(flavor: int, memory: Any, unit: Any, info: MPI.Info, comm: MPI.Intracomm, careful: bool = False) -> Window:
    """Collective. `memory` is a buffer, a size or None, as the flavor has it. For `careful`, see `Peers`."""
    if not isinstance(comm, MPI.Intracomm):
        raise wrong_type("comm", MPI.Intracomm, comm)
    if not comm:
        raise Error(MPI.ERR_COMM, "the communicator is null")
    state = State(Team.of(comm), flavor)
    try:
        _exchange(state, comm, lambda: _prepare(state, memory, unit, info))
        if flavor in (MPI.WIN_FLAVOR_ALLOCATE, MPI.WIN_FLAVOR_SHARED):
            _finish_allocating(state, comm)
        _choose_transports(state)
        return state.open(careful)
    except Exception:
        state.release()
        raise


def _exchange(state: State, comm: MPI.Intracomm, step: Callable[[], Record]) -> None:
    """Run `step` on every rank, and share the records that it makes."""
    failure = None
    try:
        record = step()
    except Exception as error:
        record, failure = Record(), error

    def fail() -> None:
        if failure:
            raise failure

    state.records = state.team.gather(comm, record)
    if failure or state.column("terms").count(record.terms) < state.team.size:
        agree(comm, fail)
        _refuse_different_terms(state, comm)


def _refuse_different_terms(state: State, comm: MPI.Intracomm) -> NoReturn:
    if len(set(comm.allgather(state.flavor))) > 1:
        raise Error(MPI.ERR_RMA_FLAVOR, "the ranks are making windows of different flavors")
    settings = comm.allgather(hints.shared(state.hints))
    for transports in dict.fromkeys(comm.allgather(state.hints.get(hints.TRANSPORTS, ""))):
        selection.named(state.team, transports)
    other = next(rank for rank, setting in enumerate(settings) if setting != settings[0])
    raise Error(MPI.ERR_INFO_VALUE, f"the hints differ: rank 0 has {settings[0]}, rank {other} has {settings[other]}")


def _prepare(state: State, memory: Any, unit: Any, info: MPI.Info) -> Record:
    state.hints = hints.at_creation(info)
    state.unit = _integer(unit)
    if state.flavor == MPI.WIN_FLAVOR_CREATE:
        state.memory = arguments.view_of(memory)
    elif state.flavor != MPI.WIN_FLAVOR_DYNAMIC:
        state.memory = View(0, _integer(memory), None)
        if state.memory.size < 0:
            raise Error(MPI.ERR_SIZE, f"the size {memory} is negative")
    if state.unit <= 0:
        raise Error(MPI.ERR_DISP, f"the displacement unit {unit} is not positive")
    state.control = Allocation(words.control_size(state.team.size)).reserve()
    if state.flavor == MPI.WIN_FLAVOR_ALLOCATE:
        _allocate(state, state.memory.size)
    return _record(state)


def _integer(value: Any) -> int:
    if not -(1 << 63) <= (number := operator.index(value)) < 1 << 63:
        raise OverflowError(f"{value} does not fit in 64 bits")
    return number


def _allocate(state: State, size: int) -> Allocation:
    block = state.block = Allocation(size, hints.alignment(state.hints))
    state.memory = View(block.address, state.memory.size, block.reserve() if size < capacity.LARGE else block)
    return block


def _record(state: State, home: int | None = None, home_address: int = 0) -> Record:
    control, memory = state.control, state.memory
    state.withdraw()
    state.keys = [exposures.expose_words(control.address, control.size, True)]
    if state.flavor == MPI.WIN_FLAVOR_DYNAMIC:
        state.keys.append(exposures.expose_regions(control.address))
    else:
        state.keys.append(exposures.expose_memory(memory.address, state.host_size, control.address))
    if state.on_device:
        state.devices().expose(memory.address, memory.size)
        home = DEVICE
    if home is None:
        shareable = not memory.size or segments.segment_of(memory.address, memory.size)
        home, home_address = state.team.rank if shareable else PRIVATE, memory.address
    return Record(
        terms=zlib.crc32(hints.shared(state.hints).encode(), state.flavor),
        size=memory.size,
        unit=state.unit,
        address=memory.address,
        key=state.keys[1],
        home=home,
        home_address=home_address,
        control=control.address,
        control_key=state.keys[0],
        apart=state.hints[hints.NONCONTIGUOUS] == "true",
        alignment=hints.alignment(state.hints),
    )


def _finish_allocating(state: State, comm: MPI.Intracomm) -> None:
    team, sizes = state.team, state.column("size")
    if state.flavor == MPI.WIN_FLAVOR_SHARED:
        reason = "they are on several hosts" if team.spans_hosts else shm.why_unmappable(team)
        if reason:
            raise Error(MPI.ERR_RMA_SHARED, f"the ranks cannot share memory: {reason}")
        if all(state.column("apart")):
            _exchange(state, comm, lambda: (_allocate(state, state.memory.size), _record(state))[1])
        else:
            _allocate_together(state, comm, sizes.tolist())
    if sum(sizes) >= capacity.LARGE:
        wanted = sum(sizes[rank] for rank in team.neighbours)
        agree(comm, lambda: capacity.require(wanted))
        agree(comm, lambda: bool(state.block and state.block.reserve()))


def _allocate_together(state: State, comm: MPI.Intracomm, sizes: list[int]) -> None:
    """Rank 0 allocates for all, and each of the others pins its part."""
    state.hints |= {hints.NONCONTIGUOUS: "false", hints.ALIGNMENT: str(max(state.column("alignment")))}
    rank = state.team.rank

    def allocate() -> Record:
        if rank:
            return state.record(rank)
        _allocate(state, _integer(sum(sizes)))
        return _record(state)

    def take_part() -> Record:
        address = state.record(0).address + sum(sizes[:rank])
        if rank:
            state.memory = state.pinned_view(0, address, sizes[rank])
        return _record(state, 0, address)

    _exchange(state, comm, allocate)
    _exchange(state, comm, take_part)


def _choose_transports(state: State) -> None:
    team, dynamic = state.team, state.flavor == MPI.WIN_FLAVOR_DYNAMIC
    private = dynamic or PRIVATE in state.column("home")
    state.plan = plan = selection.choose(team, state.hints.get(hints.TRANSPORTS, ""), private, dynamic)
    transport = plan.carrier
    if state.hints[hints.ACCUMULATE] != "fragments":
        native = transport is Mpi and (state.hints[hints.ACCUMULATE] == "native" or plan.rdma)
        state.hints[hints.ACCUMULATE] = "native" if native else "fragments" if transport else "auto"
    state.hints[hints.TRANSPORTS] = ",".join(plan.names)
    if transport is None:
        if state.hints[hints.CONNECT] == "eager":
            agree(team.comm, lambda: selection.connect_all(team, plan))
        return

    def construct() -> None:
        if transport is Mpi:
            state.carrier = open_mpi.carrier(team) if open_mpi.is_beneath() else NativeCarrier(team)
        else:
            state.carrier = Aligned(transport(team.comm), team)

    def share_keys(column: str, expose: Callable[[Carrier], int]) -> None:
        carrier = state.carrier
        assert carrier
        state.set_column(column, agree(team.comm, lambda: expose(carrier)))

    agree(team.comm, construct)
    share_keys("control_key", lambda carrier: carrier.expose(CONTROL, state.control.address, state.control.size))
    if dynamic:
        assert state.carrier
        agree(team.comm, state.carrier.open_regions)
        state.set_column("key", [0] * team.size)
    else:
        share_keys("key", lambda carrier: carrier.expose(DATA, state.memory.address, state.host_size))
