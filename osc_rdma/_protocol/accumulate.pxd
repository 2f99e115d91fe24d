from osc_rdma._protocol.peers cimport Peer, Peers
from osc_rdma._transports.endpoint cimport Transfer


cdef int accumulate(Peers peers, Peer peer, Transfer *transfer) except -1
