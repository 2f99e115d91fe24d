from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.messages.port cimport Port

# These are read without the server lock.
cdef int file        # the port's
cdef i64 stall       # the worst `Stall` of the last pass
cdef i64 origin_cpu  # of the origin last served, plus one

cdef Port *open_port(int host_ranks) except NULL
cdef bint serve_rings() noexcept nogil
cdef bint has_ring_requests() noexcept nogil
