from cpython.ref cimport PyObject

from osc_rdma._system.atomics cimport Bell, i64

cdef enum:
    ANYONE = -1  # in place of a rank: the wait depends on a holder that isn't known


cdef class Progress:
    cdef public bint oversubscribed
    cdef public int native_windows
    cdef public bint probes_world
    cdef int countdown   # calls until `look_at_clock`
    cdef int stride      # what `countdown` began at
    cdef int calls       # since `look_at_clock` last gave progress
    cdef int pauses      # ticks in a row that have had only a few calls
    cdef i64 looked      # when that last ran
    cdef i64 quickest    # recent call of `drive`
    cdef long timed      # the thread that made it: in some, `drive` does nothing


cdef struct Waiter:
    Bell *bell      # sleep on this, or else
    int fd          # on this descriptor, or else just for a time
    short events
    bint has_gil
    i64 *watchers   # counts this waiter, unless it is null
    bint serving    # counted among those who serve this process's requests
    bint sleeping   # counted among the bell's sleepers
    PyObject *cause  # if the wait is for another rank's call: the lock, the words or the collective. Otherwise null
    i64 word        # the offset among those words
    i64 turns, seen
    i64 began, active, progressed, checked, watched  # times
    i64 flowed      # when MPI last seemed to move messages
    i64 shy_until   # another thread has wanted this processor, so sleep when idle


cdef struct Service:
    # How a waiting thread stands in for the agent.
    void (*enter)(i64 time) noexcept nogil
    bint (*serve)() noexcept nogil
    void (*leave)(bint rests) noexcept nogil
    void (*catch_up)() noexcept nogil
    void (*glance)() noexcept nogil


cdef void offer(Service service) noexcept
cdef int pause(Waiter *waiter, Progress progress, int rank) except -1 nogil
cdef void watch(Waiter *waiter, Bell *bell, int fd, i64 *watchers) noexcept nogil
cdef void end(Waiter *waiter) noexcept nogil
cdef bint drive_without_gil(Progress progress) noexcept nogil
cdef void spin_while_set(const i64 *word, i64 mask, int turns) noexcept nogil
cdef void serve_arrived() noexcept nogil
cdef void glance() noexcept nogil
cdef int refuse_handler() except -1
cdef int look_at_clock(Progress progress, bint eager) except -1


cdef inline bint is_time_to_look(Progress progress) noexcept:
    """Count a call that may be a turn of the program's own polling loop. If true, `look_at_clock` must follow."""
    progress.countdown -= 1
    return progress.countdown <= 0


cdef inline void begin(Waiter *waiter, Bell *bell) noexcept nogil:
    waiter.bell = bell
    waiter.cause, waiter.watchers, waiter.has_gil = NULL, NULL, True
    waiter.fd = -1
    waiter.serving = waiter.sleeping = False
    waiter.turns = waiter.began = 0


cdef inline void stay_awake(Waiter *waiter) noexcept nogil:
    """Say that the wait is getting somewhere, so that spinning starts afresh."""
    waiter.active = 0
