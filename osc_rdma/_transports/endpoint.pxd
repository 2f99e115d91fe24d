from cpython.ref cimport PyObject
from libc.string cimport memset

from osc_rdma._datatypes.layout cimport Operator, Span, contiguous
from osc_rdma._memory.region_table cimport Region
from osc_rdma._system.atomics cimport i64, peek, poke
from osc_rdma._transports.transfer cimport PUT, Keeper, Kind, Remote, Transfer


cdef class Atomic:
    cdef i64 old
    cdef i64 number, key  # the endpoint's own


cdef class Endpoint
cdef class Completion


cdef class Part:
    cdef Endpoint endpoint
    cdef Part next
    cdef bint may_block  # it finishes only in a call that waits for the target
    # The endpoint's own:
    cdef int lane
    cdef i64 first, last
    cdef object request


cdef class Completion:
    cdef readonly bint local  # the buffers are done with, though the target may not have the data yet
    cdef Part parts           # those that are unfinished
    cdef public object error  # the first
    cdef object domain

    cdef Part add(self, Endpoint endpoint)
    cdef int refuse(self, int rank, i64 low, i64 high) except -1
    cdef bint may_block(self) noexcept
    cpdef int push(self) except -1
    cpdef bint test(self) except -1
    cpdef int wait(self) except -1
    cdef int drive(self, bint block) except -1


cdef class Endpoint:
    cdef readonly object transport
    cdef readonly int rank
    cdef readonly i64 operations, bytes, waits
    cdef bint applies, immediate, devices  # copies of its transport's capabilities
    cdef i64 least_block

    cdef int start(self, Transfer *transfer) except -1
    cdef int flush(self, Completion completion) except -1
    cdef int push(self, Part part, bint local) except -1
    cdef bint drive(self, Part part, Completion completion, bint block) except -1
    cdef int descriptor(self, Part part) noexcept
    cdef int send(self) except -1
    cdef bint suits(self, const Transfer *transfer) noexcept
    cdef bint accumulates(self, Operator operator) except -1

    cdef bint try_start(self, const Transfer *transfer, const Keeper *keeper) noexcept nogil
    cdef bint try_flush(self, bint local, bint waits) noexcept nogil

    cdef Atomic fetch_add(self, Remote remote, i64 offset, i64 value)
    cdef Atomic compare_swap(self, Remote remote, i64 offset, i64 expected, i64 value)
    cdef i64 finish(self, Atomic atomic) except? -1
    cdef int signal(self, Remote remote, i64 offset, i64 value, bint ordered) except -1

    # Only where it `applies`:
    cdef bint is_attended(self) noexcept nogil
    cdef bint has_polled(self) noexcept
    cdef int share(self, Endpoint immediate, Transfer *transfer) except -1
    cdef bint take_rejection(self, i64 *low, i64 *high) noexcept
    cdef bint signal_outcome(self, Remote remote, i64 offset, i64 failure) except -1
    cdef bint look_up(self, Remote remote, i64 offset, Region *region) except -1


cdef int begin_bytes(Endpoint endpoint, Kind kind, Remote remote, i64 offset, Span local, Completion completion
                     ) except -1


cdef inline void add_to_statistic(i64 *statistic, i64 count) noexcept nogil:
    """Threads without the GIL may lose each other's counts. Exact ones would cost them more than their operations."""
    poke(statistic, peek(statistic) + count)


cdef inline void count_transfer(Endpoint endpoint, i64 size) noexcept nogil:
    add_to_statistic(&endpoint.operations, 1)
    add_to_statistic(&endpoint.bytes, size)


cdef inline void describe_bytes(Transfer *transfer, Kind kind, i64 offset, Span local,
                                Completion completion) noexcept nogil:
    """A put or a get of contiguous bytes, whose `remote` is yet to be found. `completion` may be None."""
    memset(transfer, 0, sizeof(Transfer))
    transfer.kind = kind
    transfer.source.owner = transfer.result.owner = local.owner
    (&transfer.source if kind == PUT else &transfer.result)[0] = local
    contiguous(&transfer.target, offset, local.bytes, NULL)
    transfer.completion = NULL if completion is None else <PyObject *>completion


cdef inline Completion new_completion(bint local, object domain):
    cdef Completion completion = Completion.__new__(Completion)
    completion.local, completion.domain = local, domain
    return completion


cdef inline int flush_now(Endpoint endpoint, bint local) except -1:
    cdef Completion completion = new_completion(local, None)
    endpoint.flush(completion)
    return completion.wait()
