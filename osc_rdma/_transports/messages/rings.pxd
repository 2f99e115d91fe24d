from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.messages.port cimport Port


cdef struct Rings:
    # These are read without the server lock.
    int file        # the port's
    i64 stall       # the worst `Stall` of the last pass
    i64 origin_cpu  # of the origin last served, plus one


cdef Rings *rings_state() noexcept nogil
cdef Port *open_port(int host_ranks) except NULL
cdef bint serve_rings() noexcept nogil
cdef bint has_ring_requests() noexcept nogil
