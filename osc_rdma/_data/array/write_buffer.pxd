cimport numpy as cnp

from osc_rdma._core.domain cimport Domain
from osc_rdma._data.array.distribution cimport Distribution
from osc_rdma._data.array.selection cimport Selection
from osc_rdma._data.ranks cimport RankOwners
from osc_rdma._datatypes.layout cimport copy
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport acquire, i64, peek, poke, release
from osc_rdma._system.guard cimport Guard

cdef extern from * nogil:
    """
    /* The thread pointer, which Numba's code too can read without a call. */
    static inline int64_t osc_this_thread(void) {
    #if defined(__x86_64__)
        int64_t self;
        __asm__("movq %%fs:0, %0" : "=r"(self));
        return self;
    #else
        return (int64_t)__builtin_thread_pointer();
    #endif
    }
    """
    i64 this_thread "osc_this_thread"()


cdef struct Lane:
    # Records of one form. There is no room unless it is open. All fields are words, which _numba/lanes.py knows.
    i64 writer  # the thread that may go on writing to it without a lock, or 0
    i64 form, count, room
    i64 *indices  # a row of `room` for each axis that a record names
    char *values


cdef class WriteBuffer:
    # These are read without the GIL.
    cdef i64 batches     # that are open
    cdef i64 replace     # the kernel of a put
    cdef i64 is_dirty    # a lane is open, or transfers may be incomplete
    cdef i64 unbuffered  # writes to mapped memory that compiled code may yet make at once
    cdef i64 sent        # of the records of `own`
    cdef Lane own
    cdef i64 lock        # guards `shared`
    cdef Lane shared
    # `guard` is held to send, and to open a lane.
    cdef Guard guard
    cdef i64 last_writer  # the thread that may be in the middle of a record of `own`, or 0
    cdef tuple own_arrays, shared_arrays  # the lanes' indices and values
    cdef i64 held        # bytes that unfinished transfers may hold

    cdef i64 handles     # of compiled callers; the GIL guards this
    cdef Distribution distribution
    cdef RankOwners owners
    cdef Domain domain

    cpdef bint defer(self, Selection selection, cnp.ndarray source, tuple operator) except -1
    cpdef int settle(self) except -1


cdef inline i64 form_of(i64 kernel, i64 named) noexcept nogil:
    """A kernel is an operator's number and, from bit 8, a type's."""
    return kernel | named << 16


cdef inline Lane *enter_lane(WriteBuffer buffer) noexcept nogil:
    """That which this thread may write to, until `leave_lane`."""
    if peek(&buffer.own.writer) == this_thread():
        return &buffer.own
    spin_lock.lock(&buffer.lock)
    return &buffer.shared


cdef inline void leave_lane(WriteBuffer buffer, Lane *lane) noexcept nogil:
    if lane == &buffer.shared:
        spin_lock.unlock(&buffer.lock)


cdef inline bint has_room(const Lane *lane, i64 form, i64 count) noexcept nogil:
    return lane.form == form and lane.count + count <= lane.room


cdef inline void commit(Lane *lane, i64 first, const char *values, i64 count, i64 length) noexcept nogil:
    """Of the records from `first`, whose indices are written."""
    copy(lane.values + first * length, values, count * length)
    release(&lane.count, first + count)  # pairs with the acquire in `send`


cdef inline bint append(Lane *lane, i64 kernel, const i64 *index, i64 named, const char *values,
                        i64 length) noexcept nogil:
    """One record, whose index is in bounds. False, with nothing done, if it needs `defer`."""
    cdef i64 axis, at = lane.count
    if not has_room(lane, form_of(kernel, named), 1):
        return False
    for axis in range(named):
        lane.indices[axis * lane.room + at] = index[axis]
    commit(lane, at, values, 1, length)
    return True


cdef inline bint is_settled(WriteBuffer buffer) noexcept nogil:
    # `is_dirty` is read last, since it is set before the other two are made equal.
    return acquire(&buffer.own.count) == acquire(&buffer.sent) and not acquire(&buffer.is_dirty)


cdef inline bint may_bypass(WriteBuffer buffer) noexcept nogil:
    """Whether a write of a batch may go straight to mapped memory."""
    return peek(&buffer.unbuffered) > 0 and is_settled(buffer)


cdef inline void count_bypass(WriteBuffer buffer) noexcept nogil:
    poke(&buffer.unbuffered, peek(&buffer.unbuffered) - 1)  # threads may miss each other's, which only costs time
