"""Buffers over raw memory that keep its owner alive, in this process or in a peer."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo

from osc_rdma._memory cimport segments
from osc_rdma._system.atomics cimport fetch_add, i64


@cython.final
cdef class View:
    """While the view lives it holds `owner`, and counts in the word at `pins`, if that is not 0."""

    cdef readonly i64 address, size
    cdef readonly object owner
    cdef i64 *pins

    def __cinit__(self, i64 address, i64 size, owner, i64 pins=0):
        self.address, self.size, self.owner, self.pins = address, size, owner, <i64 *>pins
        if self.pins:
            fetch_add(self.pins, 1)

    def __dealloc__(self):
        if self.pins and not segments.forked_flag()[0]:
            fetch_add(self.pins, -1)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, <void *>self.address, self.size, False, flags)
