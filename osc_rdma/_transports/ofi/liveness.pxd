from osc_rdma._system.atomics cimport i64


cdef bint has_ended(i64 identity) noexcept nogil
