"""Buffers over raw memory that keep its owner alive, in this process or in a peer."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from posix.mman cimport MADV_DONTNEED, madvise

from osc_rdma._memory cimport files, segments
from osc_rdma._system.atomics cimport fetch_add, i64


@cython.final
@cython.no_gc_clear
cdef class View:
    """While the view lives it holds `owner`. One of a peer's heap also counts in that peer's word at `pins`."""

    cdef readonly i64 address, size
    cdef readonly object owner
    cdef i64 *pins
    cdef object __weakref__

    def __cinit__(self, i64 address, i64 size, owner, i64 pins=0):
        self.address, self.size, self.owner, self.pins = address, size, owner, <i64 *>pins
        if self.pins:
            fetch_add(self.pins, 1)

    def __dealloc__(self):
        cdef i64 start = self.address & -files.page
        if self.pins and not segments.forked:
            # The peer may now release these pages, and our MPI would go on using them if it has them registered.
            # It watches this call, which changes no byte of shared memory.
            madvise(<void *>start, self.address + self.size - start, MADV_DONTNEED)
            fetch_add(self.pins, -1)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, <void *>self.address, self.size, False, flags)
