from osc_rdma._datatypes.layout cimport Span
from osc_rdma._system.atomics cimport i64


cdef void spans_of(move, Span *to, i64 to_shift, Span *source, i64 source_shift) noexcept
cdef int run_moves(list moves, i64 to_shift, i64 source_shift) except -1
