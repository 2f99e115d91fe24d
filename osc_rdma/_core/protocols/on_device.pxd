from osc_rdma._core.target cimport Peer, Step
from osc_rdma._transports.endpoint cimport Endpoint


cdef Endpoint device_of(Peer peer, Step step)
cdef int finish_staged(Peer peer) except -1
