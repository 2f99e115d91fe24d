from osc_rdma._core.target cimport Peer, Step
from osc_rdma._transports.transfer cimport Transfer


cdef int across_regions(Peer peer, const Transfer *whole, Step step) except -1
cdef int check_pieces(Peer peer, const Transfer *transfer) except -1
