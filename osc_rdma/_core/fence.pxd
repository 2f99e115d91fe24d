from osc_rdma._core.domain cimport Domain
from osc_rdma._core.target cimport Target
from osc_rdma._system.atomics cimport i64


cdef class Fences:
    cdef Domain domain
    cdef i64 count
    cdef int round, failed
    cdef bint begun, finished, signalled
    cdef object error
    cpdef int cross(self, object error=*) except -1
    cdef int run_rounds(self, object error) except -1
    cdef int finish_transfers(self, Target partner, i64 offset) except -1
