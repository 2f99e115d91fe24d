"""The one routine that waits.

A wait is `begin`, then `pause` until a condition holds, then `end` in a `finally`. A pause first spins and serves this
process's own requests; later it releases the GIL, gives MPI progress, answers signals, sleeps, and looks for dead
peers.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.pystate cimport (
    PyInterpreterState, PyInterpreterState_ThreadHead, PyThreadState, PyThreadState_Get, PyThreadState_Next,
)
from posix.time cimport timespec

from osc_rdma._system.atomics cimport acquire, fence, fetch_add, futex_wait, now, relax
from osc_rdma._system.linux cimport pollfd, ppoll, sched_yield

cdef extern from "Python.h":
    PyInterpreterState *PyInterpreterState_Get()

cdef enum:  # nanoseconds
    SPIN_WITH_GIL = 30_000
    SPIN = 300_000
    SPIN_CROWDED = 1_500
    YIELD_CROWDED = 30_000
    SPIN_NATIVE = 100_000_000  # the MPI beneath may serve peers only while we call it
    PROGRESS_EVERY = 30_000
    SHORTEST_SLEEP = 20_000
    LONGEST_SLEEP = 1_000_000
    CHECK_EVERY = 100_000_000

cdef Service service


cdef class Watch:
    """What a wait needs to know about the ranks involved.

    `crowded`: they outnumber the processors. `native_windows`: how many of those the `mpi` transport has among them.
    """

    def progress(self):
        """Let MPI work: the peer may be blocked in a send that needs this process."""

    def check(self, int rank, double seconds):
        """Raise if `rank` (negative: any rank), awaited for `seconds` now, is dead."""

    def unreachable(self, int rank, error):
        """What to raise when the system has refused a way to `rank`."""
        return error


cdef void offer(Service offered) noexcept:
    global service
    service = offered


cdef int pause(Waiter *waiter, Watch watch, int rank) except -1:
    cdef i64 time, idle
    waiter.turns += 1
    if not waiter.began:
        waiter.began = waiter.active = waiter.progressed = waiter.checked = now()
        if waiter.bell or is_only_thread():
            start_serving(waiter)
    if waiter.serving and service.serve():
        stay_awake(waiter)
    if waiter.turns < 256 and waiter.turns & 15 and waiter.fd < 0:
        relax()
        return 0

    time = now()
    if not waiter.active:
        waiter.active = time
        if is_only_thread():
            start_serving(waiter)
    idle = time - waiter.active
    if time - waiter.began < (SPIN_CROWDED if watch.crowded else SPIN_WITH_GIL):
        relax()
        return 0
    waiter.turns = 256
    if not is_only_thread():
        stop_serving(waiter)
    with nogil:
        if idle >= (SPIN_NATIVE if watch.native_windows else YIELD_CROWDED if watch.crowded else SPIN):
            sleep(waiter, min(max(idle // 8, <i64>SHORTEST_SLEEP), <i64>LONGEST_SLEEP))
        elif watch.crowded:
            sched_yield()
    PyErr_CheckSignals()
    if time - waiter.progressed >= PROGRESS_EVERY or watch.native_windows:
        waiter.progressed = time
        watch.progress()
    if time - waiter.checked >= CHECK_EVERY:
        waiter.checked = time
        watch.check(rank, (time - waiter.began) / 1e9)
    return 0


cdef void end(Waiter *waiter) noexcept nogil:
    stop_serving(waiter)
    if waiter.sleeping:
        fetch_add(&waiter.bell.sleepers, -1)


cdef inline bint is_only_thread() noexcept:
    """Otherwise a waiter that lets go of the GIL may not get it back for long, and must not count as a server."""
    cdef PyThreadState *thread = PyThreadState_Get()
    return PyInterpreterState_ThreadHead(PyInterpreterState_Get()) == thread and PyThreadState_Next(thread) == NULL


cdef inline void start_serving(Waiter *waiter) noexcept nogil:
    if service.enter and not waiter.serving:
        waiter.serving = True
        service.enter()


cdef inline void stop_serving(Waiter *waiter) noexcept nogil:
    if waiter.serving:
        waiter.serving = False
        service.leave()


cdef void sleep(Waiter *waiter, i64 nanoseconds) noexcept nogil:
    cdef timespec limit
    cdef pollfd descriptor
    stop_serving(waiter)
    if waiter.bell == NULL:
        limit.tv_sec, limit.tv_nsec = 0, nanoseconds
        descriptor.fd, descriptor.events = waiter.fd, waiter.events
        ppoll(&descriptor, waiter.fd >= 0, &limit, NULL)
        return
    if waiter.sleeping:
        futex_wait(&waiter.bell.rings, waiter.seen, LONGEST_SLEEP)
    else:
        # The caller tests its condition once more before we sleep. The fence pairs with `ring`: either that test
        # sees the change, or the ringer sees a sleeper.
        waiter.sleeping = True
        fetch_add(&waiter.bell.sleepers, 1)
        fence()
    waiter.seen = acquire(&waiter.bell.rings)


def until(condition, Watch watch not None, int rank=ANYONE):
    """Wait until `condition()` is true, and return its value."""
    cdef Waiter waiter
    begin(&waiter, NULL)
    try:
        while not (value := condition()):
            waiter.turns |= 15  # the condition costs more than the clock
            pause(&waiter, watch, rank)
    finally:
        end(&waiter)
    return value
