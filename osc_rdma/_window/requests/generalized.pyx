"""Generalized requests: the MPI's own handles for work that it doesn't do itself. No callback takes the GIL.

MPICH 5.0 aborts in a `Waitall` that has a null request beside an unfinished generalized one, unless that has a function
to wait with. mpi4py can't give one, so requests are started here by MPICH's extension, wherever the MPI has that.
"""

cimport cython
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy

from osc_rdma._system.atomics cimport acquire, exchange, fetch_add, peek, poke, release
from osc_rdma._system.mpi_library cimport optional, required

from mpi4py import MPI

# A handle is an int or a pointer. Either is passed in the register of a `size_t`.
ctypedef int (*Start)(void *query, void *free, void *cancel, Outcome *outcome, void *handle) noexcept nogil
ctypedef int (*StartExtended)(void *query, void *free, void *cancel, void *poll, void *wait, Outcome *outcome,
                              void *handle) noexcept nogil
ctypedef int (*Complete)(size_t handle) noexcept nogil
ctypedef int (*GetStatus)(size_t handle, int *flag, void *status) noexcept nogil

cdef Start start = <Start>required("MPI_Grequest_start")
cdef StartExtended start_extended = <StartExtended>optional("MPIX_Grequest_start")
cdef Complete complete = <Complete>required("MPI_Grequest_complete")
cdef GetStatus get_status = <GetStatus>required("MPI_Request_get_status")
cdef object EMPTY_STATUS = MPI.Status()
cdef Py_ssize_t STATUS_OFFSET = MPI._addressof(EMPTY_STATUS) - id(EMPTY_STATUS), STATUS_SIZE = MPI._sizeof(MPI.Status)

HANDLE_OFFSET = MPI._addressof(MPI.REQUEST_NULL) - id(MPI.REQUEST_NULL)
HANDLE_SIZE = MPI._sizeof(MPI.Request)


cdef int query(Outcome *outcome, void *status) noexcept nogil:
    cdef int error = acquire(&outcome.error)
    memcpy(status, outcome.status, STATUS_SIZE)
    if not peek(&outcome.is_polling):
        poke(&outcome.is_told, True)
    return error


cdef int let_go(Outcome *outcome) noexcept nogil:
    if fetch_add(&outcome.holders, -1) == 1:
        free(outcome)
    return 0


cdef int cancel(Outcome *outcome, int is_complete) noexcept nogil:
    return 0


cdef int poll(Outcome *outcome, void *unused) noexcept nogil:
    """MPICH's waits call only this, so it must give the MPI progress. The call that does so comes here again."""
    cdef i64[16] status
    cdef int flag
    if not exchange(&outcome.is_polling, True):
        get_status(outcome.handle, &flag, status)
        exchange(&outcome.is_polling, False)
    return 0


cdef int wait(int count, Outcome **outcomes, double timeout, void *status) noexcept nogil:
    return poll(outcomes[0], status)


@cython.final
cdef class Generalized:
    """Until it has been completed, it can serve one transfer after another."""

    def __cinit__(self):
        cdef Outcome *outcome = <Outcome *>calloc(1, sizeof(Outcome))
        cdef int code
        if outcome == NULL:
            raise MemoryError("no memory for a request")
        self.outcome, outcome.holders = outcome, 2
        with nogil:
            if start_extended:
                code = start_extended(<void *>query, <void *>let_go, <void *>cancel, <void *>poll, <void *>wait,
                                      outcome, &outcome.handle)
            else:
                code = start(<void *>query, <void *>let_go, <void *>cancel, outcome, &outcome.handle)
        if code:
            outcome.holders = 1
            raise MPI.Exception(code)
        self.handle = MPI.Request()
        memcpy(handle_of(self.handle), &outcome.handle, HANDLE_SIZE)

    def __dealloc__(self):
        if self.outcome:
            let_go(self.outcome)

    cdef int complete(self, error) except -1:
        """`error` may be None."""
        cdef int code
        status = EMPTY_STATUS
        if error is not None:
            status = MPI.Status()
            status.error = error.Get_error_class()
        memcpy(self.outcome.status, <char *><PyObject *>status + STATUS_OFFSET, STATUS_SIZE)
        release(&self.outcome.error, 0 if error is None else status.error)
        with nogil:
            code = complete(self.outcome.handle)
        if code:
            raise MPI.Exception(code)
        return 0

    cdef bint stands_behind(self, request) noexcept:
        """Whether the program's request has this handle, and has not been freed."""
        return peek(&self.outcome.holders) == 2 and not memcmp(handle_of(request), &self.outcome.handle, HANDLE_SIZE)
