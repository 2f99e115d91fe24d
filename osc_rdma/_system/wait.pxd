from osc_rdma._system.atomics cimport Bell, i64

cdef enum:
    ANYONE = -1  # in place of a rank: the wait depends on a holder that isn't known


cdef class Watch:
    cdef public bint crowded
    cdef public int native_windows


cdef struct Waiter:
    Bell *bell      # sleep on this, or else
    int fd          # on this descriptor, or else just for a time
    short events
    bint serving    # counted among those who serve this process's requests
    bint sleeping   # counted among the bell's sleepers
    i64 turns, seen, began, active, progressed, checked


cdef struct Service:
    # How a waiting thread stands in for the agent.
    void (*enter)() noexcept nogil
    bint (*serve)() noexcept nogil
    void (*leave)() noexcept nogil


cdef void offer(Service service) noexcept
cdef int pause(Waiter *waiter, Watch watch, int rank) except -1
cdef void end(Waiter *waiter) noexcept nogil


cdef inline void begin(Waiter *waiter, Bell *bell) noexcept nogil:
    waiter.bell = bell
    waiter.fd = -1
    waiter.serving = waiter.sleeping = False
    waiter.turns = waiter.began = 0


cdef inline void stay_awake(Waiter *waiter) noexcept nogil:
    """Say that the wait is getting somewhere, so that spinning starts afresh."""
    waiter.active = 0
