from osc_rdma._core.target cimport Peer, Step
from osc_rdma._transports.transfer cimport Transfer


cdef int accumulate_in_fragments(Peer peer, const Transfer *transfer, Step step) except -1
