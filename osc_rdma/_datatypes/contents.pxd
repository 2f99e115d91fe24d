from libc.stdint cimport uintptr_t

from osc_rdma._system.atomics cimport i64

ctypedef uintptr_t Handle  # as mpi4py gives it: an int has its sign extended


cdef class Contents:
    cdef Handle handle
    cdef int combiner
    cdef bint is_predefined
    cdef i64 size, extent
    cdef i64 *numbers    # the constructor's integers, addresses and large counts, in that order
    cdef i64 count       # of those
    cdef bint is_large   # it has large counts, which moves the arguments of subarrays and distributed arrays
    cdef char *parts     # the handles of its datatypes
    cdef i64 part_count, parts_taken
    cdef bytes room      # for both
    cdef list items      # the layouts of the parts so far
    cdef Contents whole  # that this is a part of

    cdef Handle take_part(self) noexcept


cdef Handle handle_of(object thing) noexcept
cdef bint is_committed(Handle handle, object comm) except -1
cdef Contents contents_of(Handle handle)
cdef void release(Handle handle) noexcept
