cdef struct Sockets:
    int epoll      # negative until this process listens
    int sessions   # proven connections
    int stalled    # those that wait for a lock, which no event announces
    int unproven


cdef Sockets *sockets_state() noexcept nogil
cdef bint serve_sockets() noexcept nogil
cdef bint serve_events() noexcept nogil
