cimport cython
from cpython.object cimport PyObject

from osc_rdma._system.atomics cimport i64

cdef Py_ssize_t HANDLE_OFFSET, HANDLE_SIZE


cdef struct Outcome:
    i64 holders  # the `Generalized` and the MPI, of which the last frees this
    size_t handle
    i64 is_polling
    i64 is_told  # a call of the MPI has reported it to the program
    i64 error    # its release publishes `status` to `query`
    char[128] status


@cython.final
cdef class Generalized:
    cdef object handle
    cdef Outcome *outcome

    cdef int complete(self, error) except -1
    cdef bint stands_behind(self, request) noexcept


cdef inline char *handle_of(request) noexcept:
    return <char *><PyObject *>request + HANDLE_OFFSET
