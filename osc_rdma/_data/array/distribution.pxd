from osc_rdma._data.ownership cimport Parts, Tally, part_of
from osc_rdma._system.atomics cimport i64

cdef enum:
    MOST_AXES = 64  # as in NumPy


cdef struct Axis:
    Parts parts
    i64 ghosts     # the width of the halo, on each side of a block
    int rank_step  # from one part to the next
    bint is_whole  # it has one part, and no halo


cdef class Distribution:
    cdef Axis[MOST_AXES] axes
    cdef int ndim
    cdef i64 itemsize
    cdef Tally tally
    cdef readonly tuple borders, shape, grid, ghosts
    cdef readonly object dtype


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
