from osc_rdma._datatypes.layout cimport Cursor, Span
from osc_rdma._system.atomics cimport i64


cdef class Move:
    cdef Span to, source
    cdef object levels  # of their shapes
    cdef bint is_narrow
    cdef Cursor writer, reader


cdef int run_moves(list moves, i64 to_shift, i64 source_shift) except -1
