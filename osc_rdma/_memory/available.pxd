from osc_rdma._system.atomics cimport i64


cdef i64 available() noexcept nogil
