from osc_rdma._system.atomics cimport i64


cdef int find_limits() except -1
cdef i64 available() noexcept nogil
