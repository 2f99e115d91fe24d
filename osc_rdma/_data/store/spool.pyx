"""Private bytes that grow at their end, and are then given up from their start. This module needs no MPI.

A large spool is a mapping of its own, so it grows without a copy, and what it gives up returns to the system at once.
"""

cimport cython
from cpython.buffer cimport PyBUF_ANY_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy
from posix.mman cimport (
    MADV_DONTNEED, MADV_HUGEPAGE, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap, mremap,
    munmap,
)

from osc_rdma._memory.files cimport HUGE_PAGE
from osc_rdma._memory.new_array cimport new_array

import numpy as np

from osc_rdma._memory.view import View

cnp.import_array()

cdef extern from "<sys/mman.h>":
    enum: MREMAP_MAYMOVE

cdef enum:
    MAPPED_FROM = 65536    # bytes; also a multiple of any page
    HUGE_FROM = 16777216   # where the unused rest of a huge page counts little


@cython.final
cdef class Spool:
    cdef char *extend(self, i64 count) except NULL:
        """Room for so many more bytes. The earlier ones may move."""
        cdef i64 capacity = self.size + count + self.size // 4 + 64
        cdef void *data
        if self.size + count >= self.capacity:
            if capacity < MAPPED_FROM:
                data = realloc(self.data, capacity)
            else:
                capacity += -capacity & ((HUGE_PAGE if capacity >= HUGE_FROM else MAPPED_FROM) - 1)
                data = remapped(self, capacity)
            if data == NULL:
                raise MemoryError(f"cannot take {capacity} bytes to collect a field of the samples")
            self.data, self.capacity = <char *>data, capacity
        self.size += count
        return self.data + self.size - count

    cdef int add_array(self, cnp.ndarray array) except -1:
        """Its elements, in C order."""
        cdef i64 size = cnp.PyArray_NBYTES(array)
        cdef char *to = self.extend(size)
        if cnp.PyArray_IS_C_CONTIGUOUS(array):
            memcpy(to, cnp.PyArray_DATA(array), size)
        else:
            new_array(array.dtype, cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), to)[...] = array
        return 0

    def write(self, data):
        """As to a file."""
        cdef Py_buffer view
        PyObject_GetBuffer(data, &view, PyBUF_ANY_CONTIGUOUS)
        try:
            memcpy(self.extend(view.len), view.buf, view.len)
        finally:
            PyBuffer_Release(&view)

    def finish(self):
        """An array of the bytes. No more may be added."""
        self.extend(0)
        return np.asarray(View(<i64>self.data, self.size, self))

    def release(self, i64 count):
        """The first so many bytes will not be read again."""
        count &= -<i64>MAPPED_FROM
        if count > self.released:
            madvise(self.data + self.released, count - self.released, MADV_DONTNEED)
            self.released = count

    def __dealloc__(self):
        if self.capacity < MAPPED_FROM:
            free(self.data)
        else:
            munmap(self.data, self.capacity)


cdef void *remapped(Spool spool, i64 capacity) noexcept:
    cdef void *data
    if spool.capacity >= MAPPED_FROM:
        data = mremap(spool.data, spool.capacity, capacity, MREMAP_MAYMOVE)
    else:
        data = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if data == MAP_FAILED:
        return NULL
    if spool.capacity < MAPPED_FROM and spool.data:
        memcpy(data, spool.data, spool.size)
        free(spool.data)
    if capacity >= HUGE_FROM:
        madvise(data, capacity, MADV_HUGEPAGE)
    return data
