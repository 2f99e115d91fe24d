"""The elements that one transfer of an array moves, in the order of their packed values. This module needs no MPI.

A *box* has a range on each axis. Otherwise some axes are *picked*: a list of points gives their indices, and each point
has a box of the other axes.
"""

cimport cython
from cpython.ref cimport PyObject
from cpython.slice cimport PySlice_AdjustIndices, PySlice_Unpack
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.stdint cimport uint64_t

from osc_rdma._data.array.distribution cimport from_start
from osc_rdma._memory.new_array cimport new_array
from osc_rdma._system.atomics cimport multiply_overflows

import numpy as np

cdef extern from "Python.h":
    Py_ssize_t PyNumber_AsSsize_t(number, PyObject *exception) except? -1

cdef extern from "numpy/arrayobject.h":
    """
    #include <numpy/arrayscalars.h>
    #define osc_is_integer(thing) PyArray_IsScalar(thing, Integer)
    """
    bint is_numpy_integer "osc_is_integer"(thing)

cnp.import_array()

cdef enum:
    MOST_CONVERTED = 262144  # indices of another type than int64

cdef object Duration = np.timedelta64  # which counts among the integers


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Selection:
    @staticmethod
    def of(Distribution distribution not None, ranges, dict picks not None, int place):
        """`picks` has the checked int64 indices of each picked axis. The points come before the axis `place`."""
        cdef Selection self = new_selection(distribution)
        cdef cnp.ndarray indices
        for axis, numbers in enumerate(ranges):
            self.along[axis] = Along(numbers.start, numbers.step if len(numbers) > 1 else 1, len(numbers), NULL, 0)
        for axis, indices in picks.items():
            pick(self, axis, indices)
        return pack(self, place)

    @property
    def shape(self):
        return tuple([self.lengths[axis] for axis in range(self.ndim)])

    cdef bint has_shape_of(self, cnp.ndarray array) noexcept:
        cdef int axis
        if cnp.PyArray_NDIM(array) != self.ndim:
            return False
        for axis in range(self.ndim):
            if cnp.PyArray_DIM(array, axis) != self.lengths[axis]:
                return False
        return True

    cdef cnp.ndarray new_result(self):
        return new_array(<cnp.dtype>self.distribution.dtype, self.ndim, self.lengths, NULL)


cdef inline Selection new_selection(Distribution distribution):
    cdef Selection self = Selection.__new__(Selection)
    self.distribution, self.points = distribution, 1
    return self


cdef int pick(Selection self, int axis, cnp.ndarray indices) except -1:
    self.along[axis] = Along(0, 1, 1, <const i64 *>cnp.PyArray_DATA(indices), 0)
    self.points = cnp.PyArray_SIZE(indices)
    self.picks = [indices] if self.picks is None else [*self.picks, indices]
    return 0


cdef bint are_picks_in_bounds(Selection self) noexcept:
    """A bad index must be found before anything is written."""
    cdef const i64 *picks
    cdef i64 length, at, count = self.points
    cdef uint64_t signs = 0  # no branch, so that the loop is vectorised
    cdef int axis
    for axis in range(self.distribution.ndim):
        picks, length = self.along[axis].picks, self.distribution.axes[axis].parts.count
        for at in range(count if picks else 0):
            signs |= (picks[at] + length) | (length - 1 - picks[at])
    return not signs >> 63


cdef Selection pack(Selection self, int place):
    """Work out the strides of the packed values."""
    cdef i64 size = self.distribution.itemsize
    cdef int axis
    self.place = place
    for axis in range(self.distribution.ndim - 1, -1, -1):
        self.along[axis].stride = size
        size *= self.along[axis].count
        if axis == place:
            self.point_stride = size
            if multiply_overflows(size, self.points, &size):
                raise MemoryError("the index selects more than 2**63 bytes")
    self.nbytes = size
    return self


cpdef Selection select(Distribution distribution, index):
    """For the commonest indices: integers and slices, after any integer arrays of one shape.

    None for any other index, and for most mistakes.
    """
    cdef Selection self = new_selection(distribution)
    cdef Py_ssize_t named = PyTuple_GET_SIZE(index) if type(index) is tuple else index is not Ellipsis
    cdef int axis
    if named > distribution.ndim:
        return None
    for axis in range(named):
        if not read_entry(self, axis, <object>PyTuple_GET_ITEM(index, axis) if type(index) is tuple else index):
            return None
    for axis in range(named, distribution.ndim):
        keep(self, axis, 0, 1, distribution.axes[axis].parts.count)
    if self.picks is not None and not are_picks_in_bounds(self):
        return None
    return pack(self, 0)


cdef inline void keep(Selection self, int axis, i64 start, i64 step, i64 count) noexcept:
    self.along[axis] = Along(start, step if count > 1 else 1, count, NULL, 0)
    self.lengths[self.ndim] = count
    self.ndim += 1


cdef inline bint read_entry(Selection self, int axis, entry) except -1:
    cdef const Axis *whole = &self.distribution.axes[axis]
    cdef Py_ssize_t start, stop, step, count
    if type(entry) is slice:
        PySlice_Unpack(entry, &start, &stop, &step)
        count = PySlice_AdjustIndices(whole.parts.count, &start, &stop, step)
        keep(self, axis, start, step, count)
        return True
    if type(entry) is cnp.ndarray:
        return read_picks(self, axis, entry)
    if type(entry) is list:
        return read_picks(self, axis, np.asarray(entry))
    start = read_integer(entry, &whole.parts)
    self.along[axis] = Along(start, 1, 1, NULL, 0)
    return start >= 0


cdef i64 read_integer(entry, const Parts *parts) except -2:
    """The index from the axis's start; -1 if the entry is no integer, or is out of bounds."""
    if type(entry) is not int and (not is_numpy_integer(entry) or type(entry) is Duration):
        return -1
    return max(from_start(parts, PyNumber_AsSsize_t(entry, NULL)), -1)  # without an exception to raise, it clips


cdef bint read_picks(Selection self, int axis, cnp.ndarray indices) except -1:
    cdef int each
    if not cnp.PyArray_ISINTEGER(indices) or cnp.PyArray_NDIM(indices) + self.distribution.ndim > MOST_AXES:
        return False
    if axis and not (self.picks is not None and len(self.picks) == axis and self.has_shape_of(indices)):
        return False
    if cnp.PyArray_TYPE(indices) != cnp.NPY_INT64 or not cnp.PyArray_ISCARRAY_RO(indices):
        if cnp.PyArray_SIZE(indices) > MOST_CONVERTED:
            return False
        indices = indices.astype(np.int64, "C")
    pick(self, axis, indices)
    self.ndim = cnp.PyArray_NDIM(indices)
    for each in range(self.ndim):
        self.lengths[each] = cnp.PyArray_DIM(indices, each)
    return True
