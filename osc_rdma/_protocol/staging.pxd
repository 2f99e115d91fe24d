from osc_rdma._datatypes.layout cimport Span
from osc_rdma._protocol.peers cimport Peer, Peers
from osc_rdma._transports.endpoint cimport Transfer

ctypedef int (*Step)(Peers peers, Peer peer, Transfer *transfer) except -1


cdef object bring_to_host(Span *span, bint copy)
cdef int with_host_operands(Peers peers, Peer peer, Transfer *transfer, Step step) except -1
