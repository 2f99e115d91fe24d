from osc_rdma._core.target cimport Peer, Step
from osc_rdma._transports.transfer cimport Transfer


cdef int apply_in_rounds(Peer peer, const Transfer *whole, Step step) except -1
