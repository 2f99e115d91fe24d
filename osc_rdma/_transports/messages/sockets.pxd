from osc_rdma._system.atomics cimport i64


cdef struct Sockets:
    # The first three are read without the server lock.
    i64 epoll      # negative until this process listens
    i64 sessions   # proven connections
    i64 stalled    # those that wait for a lock, which no event announces
    int unproven


cdef Sockets *sockets_state() noexcept nogil
cdef bint serve_sockets() noexcept nogil
cdef bint serve_events() noexcept nogil
