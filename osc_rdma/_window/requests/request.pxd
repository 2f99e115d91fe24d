from osc_rdma._core.domain cimport Domain
from osc_rdma._transports.endpoint cimport Completion


cdef object finished_request(Domain domain)
cdef object request_for(Domain domain, int rank, Completion completion, bint overlaps)
cdef int complete_flushed(Domain domain, int rank) except -1
cdef int wait_for_workers(Domain domain) except -1
