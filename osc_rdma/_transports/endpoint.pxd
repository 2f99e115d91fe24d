from cpython.ref cimport PyObject

from osc_rdma._datatypes.layout cimport Operator, Span
from osc_rdma._memory.region_table cimport Region
from osc_rdma._system.atomics cimport compare_swap, i64, peek, poke
from osc_rdma._system.wait cimport Progress, Waiter
from osc_rdma._transports.transfer cimport Grant, Kind, Mark, Remote, Status, Transfer


cdef struct Counts:
    i64 operations, bytes, waits


cdef class Atomic:
    cdef i64 old
    cdef i64 number, key  # the endpoint's own


cdef class Endpoint
cdef class Completion


cdef class Part:
    cdef Endpoint endpoint
    cdef Part next
    cdef Mark mark
    cdef i64 first       # the number of its transfer's first request, under which a refusal is filed; or 0
    cdef bint may_block  # it finishes only in a call that waits for the target
    cdef object request  # the endpoint's own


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
    cdef Progress progress
    cdef Counts counts
    cdef bint applies  # as its transport does
    cdef i64 error     # the number behind its last LOST or FAILED

    cdef Status submit(self, Transfer *transfer) noexcept nogil
    cdef void mark(self, Mark *mark) noexcept nogil
    cdef Status flush(self, const Mark *mark, bint has_gil, Waiter *waiter) noexcept nogil
    cdef int connect(self, Transfer *transfer) except -1 nogil

    # What stands in for those, where they need Python:
    cdef int start(self, Transfer *transfer) except -1
    cdef int expect_complete(self) except -1
    cdef int complete_all(self, bint local) except -1
    cdef bint accumulates(self, Operator operator) except -1

    cdef bint drive(self, Part part, Completion completion, bint block) except -1
    cdef int descriptor(self, Part part) noexcept
    cdef int send(self) except -1

    cdef Atomic fetch_add(self, Remote remote, i64 offset, i64 value)
    cdef Atomic compare_swap(self, Remote remote, i64 offset, i64 expected, i64 value)
    cdef i64 finish(self, Atomic atomic) except? -1
    cdef int signal(self, Remote remote, i64 offset, i64 value, bint ordered) except -1

    # Only where it `applies`:
    cdef bint has_rejections(self) noexcept nogil
    cdef bint take_rejection(self, Part part, i64 *low, i64 *high) noexcept
    cdef bint signal_outcome(self, Remote remote, i64 offset, i64 failure) except -1
    cdef int look_up(self, Remote remote, i64 offset, Region *region, bint has_gil) except -1 nogil
    cdef int ask_for_lock(self, Remote remote, int wish, Grant *grant) except -1
    cdef bint is_granted(self, const Grant *grant, Waiter *waiter) except -1
    cdef void forget_grant(self, const Grant *grant) noexcept
    cdef int cancel_lock(self, Remote remote, int wish, i64 number) except -1


# These return 0; or to a caller without the GIL, NEEDS_PYTHON: it must take the GIL, and call again.
cdef int wait_for(Endpoint endpoint, const Mark *mark, bint has_gil) except -1 nogil
cdef int remove_reason(Endpoint endpoint, Transfer *transfer, int status) except -1 nogil
cdef int fail(int status, int rank, i64 number, const Span *span, bint has_gil) except -1 nogil

cdef int push(Endpoint endpoint, const Mark *mark, bint has_gil) except -1 nogil
cdef int follow(Endpoint endpoint, const Transfer *transfer) except -1 with gil
cdef int flush_now(Endpoint endpoint, bint local) except -1
cdef int start_bytes(Endpoint endpoint, Kind kind, Remote remote, i64 offset, i64 address, i64 size,
                     PyObject *owner, Completion completion=*) except -1


cdef inline void add_to_statistic(i64 *statistic, i64 count) noexcept nogil:
    """Threads without the GIL may lose each other's counts. Exact ones would cost them more than their operations."""
    poke(statistic, peek(statistic) + count)


cdef inline void count_bytes(Counts *counts, i64 size) noexcept nogil:
    add_to_statistic(&counts.operations, 1)
    add_to_statistic(&counts.bytes, size)


cdef inline void count_transfer(Counts *counts, const Transfer *transfer) noexcept nogil:
    if not transfer.is_uncounted:
        count_bytes(counts, transfer.target.bytes)


cdef inline void raise_to(i64 *word, i64 value) noexcept nogil:
    cdef i64 seen = peek(word)
    while seen < value and compare_swap(word, seen, value) != seen:
        seen = peek(word)


cdef inline Mark *empty_mark(Mark *mark, int lane, bint local=False) noexcept nogil:
    mark.numbers[0] = mark.numbers[1] = mark.numbers[2] = mark.room = 0
    mark.lane, mark.local = lane, local
    return mark


cdef inline Completion new_completion(bint local, object domain):
    cdef Completion completion = Completion.__new__(Completion)
    completion.local, completion.domain = local, domain
    return completion
