from osc_rdma._protocol.peers cimport Peer, Peers
from osc_rdma._transports.endpoint cimport Transfer


cdef int accumulate_in_fragments(Peers peers, Peer peer, const Transfer *transfer) except -1
