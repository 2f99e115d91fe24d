from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport Transfer


cdef class Access:
    cdef int rank   # of this process, or of a worker's parent
    cdef i64 held   # bytes of temporaries that unfinished transfers may hold

    cdef char *memory_of(self, int rank) except? NULL
    cdef int start(self, int rank, Transfer *transfer) except -1
    cdef int order(self, int rank) except -1
    cpdef int hold(self, i64 size) except -1
    cpdef int push(self) except -1
    cpdef bint test(self) except -1
    cpdef int wait(self) except -1
