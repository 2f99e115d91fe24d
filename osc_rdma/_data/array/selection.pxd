cimport numpy as cnp

from osc_rdma._data.array.distribution cimport MOST_AXES, Axis, Distribution, Parts, part_of
from osc_rdma._system.atomics cimport i64


cdef struct Along:
    # What is selected on one axis: `count` indices from `start`; or, if it is picked, one for each point.
    i64 start, step, count
    const i64 *picks
    i64 stride  # in the packed values, from one of those indices to the next


cdef class Selection:
    cdef Distribution distribution
    cdef Along[MOST_AXES] along
    cdef i64 points, point_stride
    cdef int place     # the axis before which the points come
    cdef list picks    # their arrays; None if the selection is a box
    cdef readonly i64 nbytes
    cdef int ndim      # of the result, where `select` has made the selection
    cdef cnp.npy_intp[MOST_AXES] lengths

    cdef bint has_shape_of(self, cnp.ndarray array) noexcept
    cdef cnp.ndarray new_result(self)


cdef i64 read_integer(entry, const Parts *parts) except -2
cdef Selection pack(Selection self, int place)
cpdef Selection select(Distribution distribution, index)


cdef struct Share:
    # The indices `first` to `first + count` of an `Along`, which all lie in one part.
    i64 first, count
    int part


cdef inline void take_share(Share *share, const Axis *axis, const Along *along, i64 first) noexcept nogil:
    cdef i64 index = along.start + first * along.step
    share.first, share.part = first, part_of(&axis.parts, index)
    cdef i64 room = index - axis.parts.starts[share.part]  # further indices, in the direction of the step
    if along.step > 0:
        room = axis.parts.starts[share.part + 1] - 1 - index
    if along.step != 1:
        room //= along.step if along.step > 0 else -along.step
    share.count = min(room + 1, along.count - first)


cdef inline void first_shares(Selection selection, Share *shares) noexcept:
    """With `next_shares`, visit the parts that the ranges of a selection touch. It must not be empty."""
    cdef int axis
    for axis in range(selection.distribution.ndim):
        if selection.along[axis].picks:
            shares[axis] = Share(0, 1, 0)
        else:
            take_share(&shares[axis], &selection.distribution.axes[axis], &selection.along[axis], 0)


cdef inline bint next_shares(Selection selection, Share *shares) noexcept:
    cdef int axis
    cdef i64 following
    for axis in range(selection.distribution.ndim - 1, -1, -1):
        following = shares[axis].first + shares[axis].count
        if following < selection.along[axis].count:
            take_share(&shares[axis], &selection.distribution.axes[axis], &selection.along[axis], following)
            return True
        if shares[axis].first:
            take_share(&shares[axis], &selection.distribution.axes[axis], &selection.along[axis], 0)
    return False
