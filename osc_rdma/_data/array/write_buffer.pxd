cimport numpy as cnp

from osc_rdma._core.domain cimport Domain
from osc_rdma._data.array.distribution cimport Distribution
from osc_rdma._data.array.selection cimport Selection
from osc_rdma._data.ranks cimport RankOwners
from osc_rdma._datatypes.layout cimport copy
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport acquire, i64, peek, poke
from osc_rdma._system.guard cimport Guard


cdef class WriteBuffer:
    # These are read without the GIL, and without a lock.
    cdef i64 batches   # that are open
    cdef i64 is_dirty  # some write may be incomplete
    cdef i64 unbuffered  # writes to mapped memory that compiled code may yet make at once
    cdef i64 replace   # the kernel of a put
    # `lock` guards these. Only the holder of `guard` changes more than `count`.
    cdef i64 lock
    cdef i64 form, count, room  # of the records; there is no room while they are being sent
    cdef i64 *indices           # a row of `room` for each axis that a record names
    cdef char *values
    # `guard` guards these.
    cdef Guard guard
    cdef cnp.ndarray index_array, value_array
    cdef i64 held      # bytes that unfinished transfers may hold

    cdef Distribution distribution
    cdef RankOwners owners
    cdef Domain domain

    cpdef bint defer(self, Selection selection, cnp.ndarray source, tuple operator) except -1
    cpdef int settle(self) except -1


cdef inline i64 form_of(i64 kernel, i64 named) noexcept nogil:
    """A kernel is an operator's number and, from bit 8, a type's."""
    return kernel | named << 16


cdef inline bint reserve(WriteBuffer buffer, i64 form, i64 count) noexcept nogil:
    """If true, the caller holds `lock`. It must write so many records from `buffer.count`, and then `commit`."""
    spin_lock.lock(&buffer.lock)
    if buffer.form == form and buffer.count + count <= buffer.room:
        return True
    spin_lock.unlock(&buffer.lock)
    return False


cdef inline void commit(WriteBuffer buffer, const char *values, i64 count, i64 length) noexcept nogil:
    copy(buffer.values + buffer.count * length, values, count * length)
    buffer.count += count
    spin_lock.unlock(&buffer.lock)


cdef inline bint append(WriteBuffer buffer, i64 kernel, const i64 *index, i64 named, const char *values,
                        i64 length) noexcept nogil:
    """One record, whose index is in bounds. False, with nothing done, if it needs `defer`."""
    cdef i64 axis
    if not reserve(buffer, form_of(kernel, named), 1):
        return False
    for axis in range(named):
        buffer.indices[axis * buffer.room + buffer.count] = index[axis]
    commit(buffer, values, 1, length)
    return True


cdef inline bint may_bypass(WriteBuffer buffer) noexcept nogil:
    """Whether a write of a batch may go straight to mapped memory."""
    return not acquire(&buffer.is_dirty) and peek(&buffer.unbuffered) > 0


cdef inline void count_bypass(WriteBuffer buffer) noexcept nogil:
    poke(&buffer.unbuffered, peek(&buffer.unbuffered) - 1)  # threads may miss each other's, which only costs time
