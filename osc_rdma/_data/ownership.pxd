from libc.stdint cimport int32_t

from osc_rdma._system.atomics cimport i64

cdef extern from * nogil:
    bint unlikely(bint condition)  # Cython's own macro


cdef struct Parts:
    # Part p holds the items `starts[p]` to `starts[p + 1]`, of `count` in all.
    i64 count
    const i64 *starts
    const int32_t *first_parts  # of each bucket of items
    int shift                   # from an item to its bucket


cdef class Borders:
    cdef Parts parts
    cdef readonly object starts
    cdef object first_parts


cdef struct Group:
    # One owner's entries in a list that is sorted by owner.
    i64 owner, first, count


cdef class Tally:
    cdef i64 *counts       # by owner; all zero between two sorts
    cdef int32_t *touched  # the owners whose count is not zero
    cdef int ranks, used

    cdef int list_groups(self, Group *groups) noexcept
    cdef void clear(self) noexcept


cdef inline i64 from_start(const Parts *parts, i64 index) noexcept nogil:
    """The item at an index that may count from the end; negative if there is none."""
    index += parts.count & (index >> 63)
    return index if index < parts.count else -1


cdef inline int part_of(const Parts *parts, i64 item) noexcept nogil:
    # Few buckets hold a border, so this branch is predicted where those of a bisection would not be.
    cdef int part = parts.first_parts[item >> parts.shift]
    while unlikely(item >= parts.starts[part + 1]):
        part += 1
    return part


cdef inline i64 take_turn(Tally tally, int owner) noexcept:
    """Count an entry, and return how many of this owner's came before it."""
    cdef i64 turn = tally.counts[owner]
    tally.counts[owner] = turn + 1
    if unlikely(not turn):
        tally.touched[tally.used] = owner
        tally.used += 1
    return turn
