"""Make a window. In the usual case that is one all-gather, which also tells every rank if one of them has failed."""

from cpython.number cimport PyNumber_Index
from libc.stdlib cimport getenv

from osc_rdma._protocol.attachments cimport Attachments
from osc_rdma._protocol.locks cimport Locks
from osc_rdma._protocol.peers cimport Peers
from osc_rdma._protocol.words cimport layout, offset_of
from osc_rdma._system.atomics cimport i64
from osc_rdma._window.epochs cimport Window
from osc_rdma._window.holdings cimport Holdings

from mpi4py import MPI

from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.view import View
from osc_rdma._protocol.words import control_size
from osc_rdma._system.errors import Error, wrong_type
from osc_rdma._transports.team import Team
from osc_rdma._window import choice, hints, holdings, negotiation
from osc_rdma._window.arguments import view_of
from osc_rdma._window.state import State

cdef int CREATE = MPI.WIN_FLAVOR_CREATE, ALLOCATE = MPI.WIN_FLAVOR_ALLOCATE
cdef int SHARED = MPI.WIN_FLAVOR_SHARED, DYNAMIC = MPI.WIN_FLAVOR_DYNAMIC
cdef object Intracomm = MPI.Intracomm
cdef tuple VARIABLES = hints.VARIABLES
cdef set live = holdings.live


def create(int flavor, memory, unit, info, comm, bint careful=False):
    """Collective. `memory` is a buffer, a size or None, as the flavor has it. For `careful`, see `Peers`."""
    if not isinstance(comm, Intracomm):
        raise wrong_type("comm", Intracomm, comm)
    if not comm:
        raise Error(MPI.ERR_COMM, "the communicator is null")
    cdef Holdings state = State(Team.of(comm), flavor)
    try:
        failure = state.exchange(comm, prepare(state, memory, unit, info))
        if not state.records.agreed:
            negotiation.refuse(state, comm, failure)
        if flavor == SHARED:
            negotiation.allocate_shared(state, comm)
        if state.records.large and (flavor == ALLOCATE or flavor == SHARED):
            negotiation.reserve_large(state, comm)
        state.choice = choice.choose(state.team, state.hints, state.records.any_private, flavor == DYNAMIC)
        if state.choice.negotiates:
            negotiation.set_up_transports(state)
        return open_window(state, careful)
    except Exception:
        state.release()
        raise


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
            state.allocate(state.memory.size)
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
        return PyNumber_Index(value)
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
    window = Window(peers, Locks(peers, not carried or team.threaded), attachments, state)
    live.add(window)
    return window
