from libc.stdint cimport int32_t

from osc_rdma._data.batch cimport unlikely
from osc_rdma._system.atomics cimport i64

cdef enum:
    MOST_AXES = 64  # as in NumPy


cdef struct Parts:
    # Part p holds the items `starts[p]` to `starts[p + 1]`, of `count` in all.
    i64 count
    const i64 *starts
    const int32_t *first_parts  # of each bucket of items
    int shift                   # from an item to its bucket


cdef struct Axis:
    Parts parts
    i64 ghosts     # the width of the halo, on each side of a block
    int rank_step  # from one part to the next
    bint is_whole  # it has one part, and no halo


cdef class Distribution:
    cdef Axis[MOST_AXES] axes
    cdef int ndim, ranks
    cdef i64 itemsize
    cdef list first_parts  # the arrays of all axes
    cdef readonly tuple starts, shape, grid, ghosts
    cdef readonly object dtype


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


cdef inline i64 padded_length(const Axis *axis, int part) noexcept nogil:
    return axis.parts.starts[part + 1] - axis.parts.starts[part] + 2 * axis.ghosts


cdef inline i64 padded_index(const Axis *axis, int part, i64 index) noexcept nogil:
    """From an index of the whole array to one of this part's padded block."""
    return index - axis.parts.starts[part] + axis.ghosts


cdef struct Location:
    int owner
    i64 element  # in the owner's padded block, as if that had only the axes taken so far


cdef inline void descend(Location *place, const Axis *axis, i64 index) noexcept nogil:
    """Take the next axis, with an index from its start."""
    cdef int part = part_of(&axis.parts, index)
    place.owner += part * axis.rank_step
    place.element = place.element * padded_length(axis, part) + padded_index(axis, part, index)
