"""What a compiled caller holds of a window or an array, from the start of its work to the end.

Transfers and flushes run without the GIL. They read the domain's table, its targets and the window's epochs while
Python threads may be changing those; so the handle holds all of them, the mappings and the counters, even past a
`Free`. A call that can't be made a transfer, as no faulty one can, takes the GIL and goes to the owner's method.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdlib cimport calloc

from osc_rdma._memory.new_array cimport new_array
from osc_rdma._system.atomics cimport fetch_add, now
from osc_rdma._system.numba_errors cimport is_abandoned, leave_if_abandoned, throw
from osc_rdma._system.package_lock cimport package_lock
from osc_rdma._system.wait cimport drive_without_gil, glance, look_at_clock
from osc_rdma._transports.keeper cimport as_object
from osc_rdma._transports.transfer cimport Counting

import threading

import numpy as np

from osc_rdma._system.errors import as_error

cdef extern from * nogil:
    """
    static __thread int64_t osc_progress_due, osc_handlers_due;
    """
    i64 progress_due "osc_progress_due"
    i64 handlers_due "osc_handlers_due"

cdef extern from "Python.h" nogil:
    unsigned long PyThread_get_thread_ident()

cnp.import_array()

cdef enum:  # nanoseconds
    PROGRESS_EVERY = 2_000_000
    HANDLERS_EVERY = 50_000_000

# In the order of osc_rdma.h.
DTYPES = tuple([np.dtype(name) for name in "i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16 ?".split()])
OP_NAMES = tuple("SUM PROD MIN MAX BAND BOR BXOR LAND LOR LXOR REPLACE NO_OP".split())


cdef struct Ticket:
    i64 uses
    Ticket *next  # that is free


cdef Ticket *free_tickets = NULL
cdef unsigned long main_thread = threading.main_thread().ident


@cython.final
@cython.no_gc
cdef class Handle:
    def __cinit__(self, owner, Domain domain, client):
        global free_tickets
        cdef Ticket *ticket = free_tickets if free_tickets else <Ticket *>calloc(1, sizeof(Ticket))
        if ticket == NULL:
            raise MemoryError("no memory for a handle")
        self.ticket, free_tickets = <size_t>ticket, ticket.next
        self.owner, self.client = owner, client
        if domain is not None and domain.closed is None:
            self.domain, self.held = domain, (domain.table, domain.memory, domain.held)
            if domain.observer is None:
                self.peers = PySequence_Fast_ITEMS(<PyObject *>domain.table)
            fetch_add(&domain.origin.without_gil, 1)

    def __dealloc__(self):
        global free_tickets
        cdef Ticket *ticket = <Ticket *>self.ticket
        if ticket:
            with cython.critical_section(package_lock):
                ticket[0] = Ticket(ticket.uses + 1, free_tickets)
                free_tickets = ticket
        if self.domain is not None:
            fetch_add(&self.domain.origin.without_gil, -1)

    def check(self):
        """Raise the first error, once."""
        with cython.critical_section(package_lock):
            error, self.error = self.error, None
            if error is not None:
                raise error

    cdef int fail(self, error) noexcept:
        """Return the status."""
        if self.throws:
            throw(error)
            return 1
        with cython.critical_section(package_lock):
            if self.error is None:
                self.error = error
        return as_error(error).Get_error_class()


cdef int make_progress(Handle handle) noexcept nogil:
    """A loop that polls mapped memory must let MPI deliver, and Ctrl-C end it. Return a status."""
    global progress_due
    glance()
    cdef i64 time = now()
    if is_abandoned():
        return make_progress_with_gil(handle, time)
    if time < progress_due or handle.peers == NULL:
        return 0
    progress_due = time + PROGRESS_EVERY
    cdef bint has_handlers = time >= handlers_due and PyThread_get_thread_ident() == main_thread
    return 0 if not has_handlers and drive_without_gil(handle.domain.team) else make_progress_with_gil(handle, time)


cdef int make_progress_with_gil(Handle handle, i64 asked) noexcept with gil:
    global progress_due, handlers_due
    # Another thread may have kept the GIL for milliseconds, which must stay a small part of this one's time.
    progress_due = now() + max(<i64>PROGRESS_EVERY, 16 * (now() - asked))
    handlers_due = progress_due + HANDLERS_EVERY
    try:
        leave_if_abandoned()
        PyErr_CheckSignals()
        with cython.critical_section(package_lock):
            return look_at_clock(handle.domain.team, False) if handle.domain.closed is None else 0
    except BaseException as error:
        return handle.fail(error)


cdef tuple adopt(Transfer *transfer):
    """Make a transfer that of a caller with the GIL. Return its new owners, which that must hold."""
    source = as_object(transfer.source.owner, transfer.keeper)
    result = as_object(transfer.result.owner, transfer.keeper)
    transfer.source.owner, transfer.result.owner, transfer.keeper = <PyObject *>source, <PyObject *>result, NULL
    return source, result


cdef cnp.ndarray view_of(Buffer buffer, i64 count, cnp.dtype dtype):
    cdef cnp.npy_intp length = count
    if buffer.data == NULL and count > 0:
        raise ValueError("a buffer is null")
    cdef cnp.ndarray view = new_array(dtype, 1, &length, buffer.data)
    if buffer.owner:
        cnp.set_array_base(view, as_object(buffer.owner, &numba_keeper))
    return view


def use_keepers(size_t acquire, size_t release):
    """The addresses of the functions that count the references to Numba's arrays."""
    numba_keeper.hold, numba_keeper.let_go = <Counting>acquire, <Counting>release
