"""Turn the arguments of a creation into the spec of a domain."""

from libc.stdlib cimport getenv

from osc_rdma._window.epochs cimport Epochs

from mpi4py import MPI

from osc_rdma._core.window_spec import WindowSpec
from osc_rdma._diagnosis.domains import create_domain
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._window import hints
from osc_rdma._window.arguments import c_size, view_of

cdef int CREATE = MPI.WIN_FLAVOR_CREATE
cdef object INFO_NULL = MPI.INFO_NULL
cdef object new_tuple = tuple.__new__  # a named tuple's own constructor is bytecode
cdef tuple VARIABLES = hints.VARIABLES

cdef list variables = None        # their values when they were last read
cdef object default_hints = None  # that those give


def create(int flavor, memory, unit, info, comm):
    """Collective. `memory` is a buffer or a size, as the flavor has it."""
    given = None
    try:
        if info is not INFO_NULL and hints.asks_for_native(info):
            raise Error(MPI.ERR_INFO_VALUE, hints.ASKS_FOR_NATIVE)
        given = hints_of(info)
        spec = spec_of(flavor, memory, unit, given)
    except Exception as error:  # which the other ranks must hear of
        spec = error
    return Epochs(create_domain(comm, spec), given)


cdef object spec_of(int flavor, memory, unit, given):
    checked_unit = c_size(unit)
    view = view_of(memory) if flavor == CREATE else View(0, c_size(memory), None)
    if view.size < 0:
        raise Error(MPI.ERR_SIZE, f"the size {memory} is negative")
    if checked_unit <= 0:
        raise Error(MPI.ERR_DISP, f"the displacement unit {unit} is not positive")
    fields = flavor, view, checked_unit, given.alignment, given.apart, given.settings, given.digest, False
    return new_tuple(WindowSpec, fields)


cpdef hints_of(info):
    global variables, default_hints
    cdef list values = [variable(name) for name in VARIABLES]
    if values != variables:
        default_hints, variables = hints.from_environment(), values
    return default_hints if info is INFO_NULL else default_hints.updated(hints.given(info))


cdef const char *variable(const char *name) noexcept:
    """`os.environ` takes far longer."""
    cdef const char *value = getenv(name)
    return value if value else <const char *>b""
