from osc_rdma._core.target cimport Peer, Step
from osc_rdma._transports.transfer cimport Transfer


cdef bint may_defer(Peer peer, const Transfer *transfer) except -1
cdef int defer_transfer(Peer peer, Transfer *transfer, Step step) except -1
