from libc.stdint cimport int32_t

from osc_rdma._datatypes.layout cimport Shape
from osc_rdma._system.atomics cimport i64

cdef extern from * nogil:
    bint unlikely(bint condition)  # Cython's own macro


cdef struct Entry:
    # The `turn`-th of its batch that goes to `owner`.
    i64 offset
    int32_t owner, turn


cdef struct Group:
    # One owner's entries, once they are sorted.
    i64 owner, first, count


cdef class Batch:
    cdef object arrays
    cdef bytes memory
    cdef Entry *entries  # unsorted
    cdef Group *groups   # one for each of the `owners` that have entries
    cdef int owners
    cdef Shape *shapes   # of each group: the target's, and the local one
    cdef i64 *offsets    # of the entries, sorted
    cdef i64 *places     # the caller's words for each entry
    cdef i64 *counts     # by rank; after `list_groups`, where its group begins

    cdef void list_groups(self, int last) noexcept


cdef inline Entry enter(Batch batch, int owner, i64 offset) noexcept:
    cdef i64 turn = batch.counts[owner]
    batch.counts[owner] = turn + 1
    if unlikely(not turn):
        batch.groups[batch.owners].owner = owner
        batch.owners += 1
    return Entry(offset, owner, turn)


cdef inline i64 sort_entry(const Entry *entry, const i64 *counts, i64 *offsets) noexcept:
    """Put its offset in order, and return where that is. The arrays are a batch's."""
    # No step depends on a store of the one before, as it would with a running count for each owner.
    cdef i64 to = counts[entry.owner] + entry.turn
    offsets[to] = entry.offset
    return to
