"""Make a window. In the usual case that is one all-gather, which also tells every rank if one of them has failed."""

from libc.stdlib cimport getenv

from osc_rdma._protocol.attachments cimport Attachments
from osc_rdma._protocol.locks cimport Locks
from osc_rdma._protocol.peers cimport Peers
from osc_rdma._protocol.words cimport layout, offset_of
from osc_rdma._system.atomics cimport i64
from osc_rdma._window.epochs cimport Window
from osc_rdma._window.holdings cimport Holdings

from mpi4py import MPI

from osc_rdma._memory import files
from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.view import View
from osc_rdma._protocol.words import control_size
from osc_rdma._system.deferral import Deferral
from osc_rdma._system.errors import Error, wrong_type
from osc_rdma._team.collectives import together
from osc_rdma._team.team import Team
from osc_rdma._window import choice, hints, holdings, negotiation
from osc_rdma._window.arguments import view_of
from osc_rdma._window.state import State

cdef int CREATE = MPI.WIN_FLAVOR_CREATE, ALLOCATE = MPI.WIN_FLAVOR_ALLOCATE
cdef int SHARED = MPI.WIN_FLAVOR_SHARED, DYNAMIC = MPI.WIN_FLAVOR_DYNAMIC
cdef object Intracomm = MPI.Intracomm
cdef tuple VARIABLES = hints.VARIABLES
cdef set live = holdings.live


cpdef checked(comm):
    if not isinstance(comm, Intracomm):
        raise wrong_type("comm", Intracomm, comm)
    if not comm:
        raise Error(MPI.ERR_COMM, "the communicator is null")
    return comm


def create(int flavor, memory, unit, info, comm, bint careful=False):
    """Collective. `memory` is a buffer, a size or None, as the flavor has it. For `careful`, see `Peers`."""
    team = Team.existing(checked(comm))
    if team is None:
        with together(comm):
            Team(comm)
            return create(flavor, memory, unit, info, comm, careful)
    cdef Holdings state = State(team, flavor)
    try:
        failure = state.exchange(comm, prepare(state, memory, unit, info))
        if is_settled(state):
            return open_window(state, careful)
        deferral = Deferral()
    except BaseException:
        state.abandon(comm) if state.announced else state.release()
        raise
    with deferral:
        try:
            negotiation.negotiate(state, comm, failure)
        except Exception:
            state.release()
            raise
        return open_window(state, careful)


cdef bint is_settled(Holdings state) except -1:
    """Whether the records are all that the window needs. Every rank comes to the same answer."""
    if not state.records.agreed or state.records.lacks_comm or state.flavor == SHARED:
        return False
    if state.records.large and state.flavor == ALLOCATE:
        return False
    state.choice = choice.earlier(state.team, state.hints, state.records.any_private, state.flavor == DYNAMIC)
    if state.choice is None or state.choice.negotiates:
        return False
    return not (state.choice.gated and state.team.spans_hosts)


cdef object prepare(Holdings state, memory, unit, info):
    """Do what needs no other rank. Return the exception, if that fails."""
    try:
        state.hints = hints_of(info)
        state.unit = integer(unit)
        if state.flavor == CREATE:
            state.memory = view_of(memory)
        elif state.flavor != DYNAMIC:
            state.memory = View(0, integer(memory), None)
            if state.memory.size < 0:
                raise Error(MPI.ERR_SIZE, f"the size {memory} is negative")
        if state.unit <= 0:
            raise Error(MPI.ERR_DISP, f"the displacement unit {unit} is not positive")
        state.control = Allocation(control_size(state.team.size)).reserve()
        state.control_address = state.control.address
        if state.flavor == ALLOCATE:
            holdings.drop_unpinned()
            block = Allocation(state.memory.size, state.hints.alignment, for_window=True)
            state.memory = View(block.address, block.size, block)
        elif state.flavor == SHARED and state.team.rank == 0:
            state.offered_file = files.create()
    except Exception as error:
        return error


cpdef hints_of(info):
    return hints.at_creation(info, tuple([variable(name) for name in VARIABLES]))


cdef bytes variable(const char *name):
    """`os.environ` takes far longer."""
    cdef const char *value = getenv(name)
    return value if value else b""


cdef i64 integer(value) except? -1:
    try:
        return value
    except OverflowError:
        raise OverflowError(f"{value} does not fit in 64 bits") from None


cdef Window open_window(Holdings state, bint careful):
    cdef bint carried = state.carrier is not None
    team, chosen, attachments = state.team, state.choice, None
    peers = Peers(team.rank, team.size, state.connect, state.connect_device, team, chosen.accumulates, carried, careful)
    if state.flavor == DYNAMIC:
        anchor = state.control_address + offset_of(&layout().anchor)
        registrations = state.carrier.registrations if carried else None
        attachments = Attachments(peers, anchor, registrations, chosen.reaches_private)
    if state.device_route is not None:
        state.device_route.allows_ipc = chosen.plan.ipc
    window = Window(peers, Locks(peers, team, chosen.gated), attachments, state)
    live.add(window)
    return window
