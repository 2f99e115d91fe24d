"""Where the arrays of one object lie in its block. This module needs no MPI.

Arrays that overlap are copied as one span of bytes, and keep their strides. All others are packed, each in its order.
No element of a broadcast is copied twice. Whatever stays a view in these ways also stays read-only, if it was.

A *place* is an array's dtype or its letter, its shape, offset and strides, and whether it is writable.
"""

cimport numpy as cnp

from osc_rdma._system.atomics cimport i64

import numpy as np

from osc_rdma._datatypes.dtypes import canonical
from osc_rdma._memory.view import View

cnp.import_array()

cdef enum:
    MOST_GAPS = 2  # a span of several views may be this many times as large as those views, packed


def lay_out(list arrays, i64 alignment, apart):
    """Each array's place; by rising offset, what must be written there in C order; and the block's size.

    The arrays whose numbers are in `apart` overlap no other there.
    """
    cdef list places = [None] * len(arrays), parts = [], members, numbers
    cdef i64 end = 0, low, high, packed
    cdef cnp.ndarray array, core
    for low, high, members in overlapping(arrays, apart):
        cores, packed = {}, 0
        for number in members:
            core = without_repeats(arrays[number])
            key = len(members) > 1 and (address_of(core), (<object>core).shape, (<object>core).strides, core.itemsize)
            packed += 0 if key in cores else cnp.PyArray_NBYTES(core)
            cores.setdefault(key, (core, []))[1].append(number)
        if high - low < (MOST_GAPS * packed if len(cores) > 1 else packed):
            end += (low - end) & (alignment - 1)
            parts.append((end, np.asarray(View(low, high - low, [arrays[number] for number in members]))))
            for number in members:
                array = arrays[number]
                places[number] = place_of(array, end + address_of(array) - low, (<object>array).strides)
            end += high - low
            continue
        for core, numbers in cores.values():
            end += -end & (alignment - 1)
            is_fortran = cnp.PyArray_ISFORTRAN(core)
            parts.append((end, core.T if is_fortran else core))
            for number in numbers:
                array = arrays[number]
                strides = None if cnp.PyArray_IS_C_CONTIGUOUS(array) else packed_strides(core, array, is_fortran)
                places[number] = place_of(array, end, strides, len(numbers) == 1 and core is array)
            end += cnp.PyArray_NBYTES(core)
    return places, parts, end


cpdef tuple place_of(cnp.ndarray array, offset, strides, bint is_own=False):
    cdef object dtype = array.dtype
    dtype = dtype if dtype.isbuiltin == 1 else canonical(dtype)
    name = dtype.char if cnp.PyArray_ISNUMBER(array) and dtype.isbuiltin == 1 else dtype
    return name, (<object>array).shape, offset, strides, is_own or cnp.PyArray_ISWRITEABLE(array)


def array_at(tuple place, block):
    dtype, shape, offset, strides, is_writable = place
    array = np.ndarray(shape, dtype, block, offset, strides)
    if not is_writable:
        array.flags.writeable = False
    return array


cpdef tuple bounds_of(cnp.ndarray array):
    """The addresses of its lowest byte, past its highest, and of its first element."""
    cdef i64 low = address_of(array), high = address_of(array), reach
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        reach = cnp.PyArray_STRIDE(array, axis) * max(cnp.PyArray_DIM(array, axis) - 1, 0)
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high + min(cnp.PyArray_ITEMSIZE(array), cnp.PyArray_NBYTES(array)), address_of(array)


cdef inline i64 address_of(cnp.ndarray array) noexcept:
    return <i64>cnp.PyArray_DATA(array)


cdef list overlapping(list arrays, apart):
    """Spans of addresses, each with the numbers of the arrays in it."""
    cdef list spans = [], last = None
    for (low, high, _), number in sorted([(bounds_of(array), number) for number, array in enumerate(arrays)]):
        if number in apart:
            spans.append((low, high, [number]))
        elif last is None or low >= last[1]:
            spans.append(last := [low, high, [number]])
        else:
            last[1] = max(last[1], high)
            last[2].append(number)
    return spans


cdef object without_repeats(array):
    if cnp.PyArray_ISONESEGMENT(array) or all(array.strides):
        return array
    core = array[tuple([slice(None if stride else 1) for stride in array.strides])]
    return array if core.shape == array.shape else core


cdef tuple packed_strides(core, array, bint is_fortran):
    strides, step = [0] * core.ndim, core.itemsize
    for axis in range(core.ndim)[:: 1 if is_fortran else -1]:
        strides[axis] = step if core.shape[axis] == array.shape[axis] else 0
        step *= core.shape[axis]
    return tuple(strides)
