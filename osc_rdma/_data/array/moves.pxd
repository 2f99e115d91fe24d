from osc_rdma._system.atomics cimport i64


cdef int run_moves(list moves, i64 to_shift, i64 source_shift) except -1
