from osc_rdma._owners.ownership cimport Parts, Tally
from osc_rdma._system.atomics cimport i64

cdef enum:
    MOST_AXES = 64  # as in NumPy


cdef struct Axis:
    Parts parts
    i64 ghosts     # the width of the rim, on each side of a block
    int rank_step  # from one part to the next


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
