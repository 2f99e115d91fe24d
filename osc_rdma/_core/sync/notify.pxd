from osc_rdma._core.domain cimport Domain
from osc_rdma._core.sync.remote_counters cimport RemoteCounters
from osc_rdma._core.target cimport Target
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport Transfer


cdef class Counters:
    cdef Domain domain
    cdef object block
    cdef object rows      # each rank's count, address and key
    cdef dict words       # by rank, once they have been needed
    cdef tuple replacing  # what `replace` needs to go on after an interrupt
    cdef bint must_cross

    cdef RemoteCounters words_of(self, int rank)
    cdef i64 offset(self, int rank, i64 index) except -1
    cdef int with_notification(self, Target target, Transfer *transfer, i64 index) except -1
    cpdef i64 value_of(self, i64 index, bint reset=*) except? -1
    cpdef i64 wait_for(self, i64 index, i64 value) except? -1
