"""A *record* holds any one value: a tag, and then bytes. This module needs no MPI.

| tag           | what follows                                                                   |
| TEXT, BYTES   | the UTF-8, or the bytes                                                        |
| ARRAY, TENSOR | NumPy's type number, the number of axes, the shape, and the elements           |
| SCALAR        | the same, for one of NumPy's numbers                                           |
| PICKLE        | a pickle that has no arrays                                                    |
| WITH_ARRAYS   | a pickle, its block of arrays, a pickle of their places, and a `Trailer`       |
"""

cimport cython
from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.string cimport memcpy, memset

from osc_rdma._data.array.distribution cimport MOST_AXES
from osc_rdma._memory.new_array cimport new_array

import pickle
import sys

import numpy as np

from osc_rdma._data.share import pickling

cnp.import_array()

cdef enum:
    TEXT, BYTES, ARRAY, TENSOR, SCALAR, PICKLE, WITH_ARRAYS

cdef enum:
    SMALL = 4096  # bytes of a pickle

cdef object memmap = np.memmap, loads = pickle.loads
cdef set NUMBERS = {np.dtype(letter).type for letter in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
cdef cnp.dtype BYTE = np.dtype(np.uint8)


cdef struct Trailer:
    i64 block, places  # where they begin in the record


cdef cnp.ndarray plain_array(value):
    """The array that is all there is to an array or a tensor; or None."""
    if type(value) is cnp.ndarray or type(value) is memmap:
        return value
    if type(value) is not getattr(sys.modules.get("torch"), "Tensor", None) or value.__dict__:
        return None
    try:
        return value.numpy()
    except (TypeError, RuntimeError):  # NumPy lacks its type, device or layout; or it has a gradient
        return None


cdef inline i64 aligned(i64 size) noexcept:
    return size + (-size & (ALIGNMENT - 1))


@cython.final
cdef class RecordWriter:
    def __init__(self, Spool spool not None):
        self.spool = spool

    cdef int add(self, value) except -1:
        """Append its record to the spool; or raise, and append nothing."""
        cdef i64 start = self.spool.size
        cdef cnp.ndarray array
        try:
            if type(value) is str:
                return add_bytes(self.spool, TEXT, (<str>value).encode("utf-8", "surrogatepass"))
            if type(value) is bytes:
                return add_bytes(self.spool, BYTES, value)
            if type(value) in NUMBERS:
                return add_numbers(self.spool, SCALAR, cnp.PyArray_FROM_O(value))
            array = plain_array(value)
            if array is not None and cnp.PyArray_ISNUMBER(array) and cnp.PyArray_ISNOTSWAPPED(array):
                return add_numbers(self.spool, ARRAY if array is value else TENSOR, array)
            return self.add_pickle(value)
        except BaseException:
            self.spool.size, self.pickler = start, None
            raise

    cdef int add_pickle(self, value) except -1:
        cdef Spool spool = self.spool
        cdef i64 start = spool.size
        cdef Trailer trailer
        pickler, self.pickler = self.pickler or pickling.Pickler(spool), None
        spool.extend(1)[0] = PICKLE
        pickler.dump(value)
        pickler.clear_memo()
        if spool.size - start < SMALL:  # a memo never shrinks, and each later value would pay for clearing a large one
            self.pickler = pickler
        if not pickler.arrays:
            return 0
        places, parts, _ = pickler.take_layout(ALIGNMENT)
        spool.data[start], trailer.block = WITH_ARRAYS, aligned(spool.size - start)
        for offset, array in parts:
            spool.extend(start + trailer.block + <i64>offset - spool.size)
            spool.add_array(array)
        trailer.places = spool.size - start
        spool.write(pickle.dumps(places))
        memcpy(spool.extend(sizeof(Trailer)), &trailer, sizeof(Trailer))
        return 0


cdef int add_bytes(Spool spool, char tag, bytes data) except -1:
    cdef char *record = spool.extend(1 + len(data))
    record[0] = tag
    memcpy(record + 1, <char *>data, len(data))
    return 0


cdef int add_numbers(Spool spool, char tag, cnp.ndarray array) except -1:
    cdef int ndim = cnp.PyArray_NDIM(array)
    cdef char *record = <char *>memset(spool.extend(aligned(3 + 8 * ndim)), 0, aligned(3 + 8 * ndim))
    record[0], record[1], record[2] = tag, cnp.PyArray_TYPE(array), ndim
    if ndim:
        memcpy(record + 3, cnp.PyArray_DIMS(array), 8 * ndim)
    return spool.add_array(array)


cdef inline cnp.ndarray view_of(cnp.ndarray base, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape, char *data):
    cdef cnp.ndarray array = new_array(dtype, ndim, shape, data)
    cnp.set_array_base(array, base)
    return array


cdef inline object bytes_at(char *record, i64 start, i64 stop):
    return PyMemoryView_FromMemory(record + start, stop - start, PyBUF_READ)


cdef object load_record(char *record, i64 size, cnp.ndarray base):
    """The value, whose arrays are views of the `base` in which the record lies."""
    cdef cnp.npy_intp[MOST_AXES] shape
    cdef Trailer trailer
    cdef char tag = record[0]
    if tag == TEXT:
        return PyUnicode_DecodeUTF8(record + 1, size - 1, "surrogatepass")
    if tag == BYTES:
        return record[1:size]
    if tag == PICKLE:
        return loads(bytes_at(record, 1, size))
    if tag == WITH_ARRAYS:
        memcpy(&trailer, record + size - sizeof(Trailer), sizeof(Trailer))
        shape[0] = trailer.places - trailer.block
        block = view_of(base, BYTE, 1, shape, record + trailer.block)
        buffers = pickling.buffers(loads(bytes_at(record, trailer.places, size)), block)
        return loads(bytes_at(record, 1, trailer.block), buffers=buffers)
    memcpy(shape, record + 3, 8 * record[2])
    array = view_of(base, cnp.PyArray_DescrFromType(record[1]), record[2], shape, record + aligned(3 + 8 * record[2]))
    return array if tag == ARRAY else array[()] if tag == SCALAR else tensor_of(array)


def tensor_of(array):
    return (sys.modules.get("torch") or __import__("torch")).from_numpy(array)


def load(cnp.ndarray record not None):
    """The value of a contiguous array of bytes."""
    return load_record(cnp.PyArray_BYTES(record), cnp.PyArray_SIZE(record), record)
