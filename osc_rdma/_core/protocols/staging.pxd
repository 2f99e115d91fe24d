from osc_rdma._core.target cimport Peer, Step
from osc_rdma._datatypes.layout cimport Span
from osc_rdma._transports.transfer cimport Transfer


cdef int wait_for_stream(const Span *span) except -1
cdef object bring_to_host(Span *span, bint copy)
cdef int with_host_operands(Peer peer, Transfer *transfer, Step step) except -1
