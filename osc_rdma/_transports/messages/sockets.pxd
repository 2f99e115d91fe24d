from osc_rdma._system.atomics cimport i64

# These are read without the server lock.
cdef i64 epoll     # negative until this process listens
cdef i64 sessions  # proven connections
cdef i64 stalled   # those that wait for a lock, which no event announces

cdef bint serve_sockets() noexcept nogil
cdef bint serve_events() noexcept nogil
