from osc_rdma._core.domain cimport Domain
from osc_rdma._system.atomics cimport i64


cdef int post(Domain domain, tuple origins) except -1
cdef int start(Domain domain, tuple targets) except -1
cdef int complete(Domain domain, tuple targets) except -1
cdef bint completed(Domain domain, i64 count, bint block, int rank) except -1
