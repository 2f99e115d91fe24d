"""The one routine that waits, and MPI's progress while the program waits in a loop of its own.

A wait is `begin`, then `pause` until a condition holds, then `end` in a `finally`. A pause first spins and serves this
process's own requests; later it releases the GIL, gives MPI progress, answers signals, and looks for dead peers. MPI
moves messages only while it is called, so a waiter sleeps only where its processor is wanted.
A waiter without the GIL does all but the last two, for which it is told to take the GIL once they are due.

Any bytecode may run a signal handler, for any time. So a waiter never counts as a server while bytecode runs.
"""

import threading

from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from posix.time cimport CLOCK_MONOTONIC_COARSE, clock_gettime, timespec

from osc_rdma._system cimport signals
from osc_rdma._system.atomics cimport acquire, fence, fetch_add, futex_wait, now, peek, relax, release
from osc_rdma._system.gil cimport release_gil, take_gil_back
from osc_rdma._system.linux cimport pollfd, ppoll, pthread_atfork, sched_yield
from osc_rdma._system.mpi_library cimport required
from osc_rdma._system.numba_errors cimport leave_if_abandoned

from mpi4py import MPI

from osc_rdma._system.errors import Error

cdef extern from "Python.h" nogil:  # for callers that have the GIL
    void *PyInterpreterState_Get()
    void *PyInterpreterState_ThreadHead(void *interpreter)
    void *PyThreadState_Get()
    bint PyGILState_Check()  # for any caller
    void *PyThreadState_Next(void *thread)

ctypedef int (*Finalized)(int *flag) noexcept nogil
ctypedef int (*Iprobe)(int source, int tag, size_t comm, int *flag, void *status) noexcept nogil

cdef enum:  # nanoseconds
    SPIN_WITH_GIL = 30_000
    SPIN = 300_000
    SPIN_OVERSUBSCRIBED = 1_500
    YIELD_OVERSUBSCRIBED = 30_000
    SPIN_NATIVE = 100_000_000  # the MPI beneath may serve peers only while we call it
    PROGRESS_EVERY = 30_000
    SHORTEST_SLEEP = 20_000
    LONGEST_SLEEP = 1_000_000
    CHECK_EVERY = 100_000_000
    WATCH_EVERY = 20_000_000
    DISPLACED = 500_000        # off the processor for this long: another thread computes on it
    SHY = 50_000_000           # how long a displaced waiter behaves as in a crowd
    SLEEP_A_CALL = 40_000      # of `drive`: each may take just one small message, which is too quick to notice
    LONGEST_BURST = 100_000
    OVERDUE = 1_000_000_000    # a wait this long runs signal handlers, whatever its caller holds
    LONGEST_POLL_GAP = 100_000_000

cdef enum:  # calls
    PATIENCE = 16              # of `drive` that find no work, after one that has
    LONGEST_STRIDE = 16
    SLOW_LOOP = 4              # ticks in a row with few calls; one pause alone makes no loop
    POLL_EVERY = 4096
    POLL_EVERY_EAGER = 32

cdef Finalized finalized = <Finalized>required("MPI_Finalized")
cdef Iprobe iprobe = <Iprobe>required("MPI_Iprobe")
cdef size_t WORLD = MPI.COMM_WORLD.handle
cdef int UNUSUAL_TAG = 32749  # a probe that finds a message gives no progress
cdef i64 NEVER = <i64>1 << 62
cdef i64 poll_due = 0  # by the coarse clock
cdef Service service
cdef object watcher = None
cdef i64 watched_from = NEVER


cdef class Progress:
    """What a wait needs to know about the ranks involved.

    `oversubscribed`: they outnumber the processors.
    `native_windows`: how many windows of the MPI beneath a transport has open among them.
    `probes_world`: any thread may give progress by a probe of COMM_WORLD.
    """

    def drive(self):
        """Let MPI work: the peer may be blocked in a send that needs this process."""

    def poll(self):
        """Give progress now and then. For calls that the program may repeat until a peer has done something."""
        if is_time_to_look(self):
            look_at_clock(self, False)

    def check(self, int rank, double seconds):
        """Raise if `rank` (negative: any rank), awaited for `seconds` now, is dead."""

    def unreachable(self, int rank, error):
        """What to raise when the system has refused a way to `rank`."""
        return error


cdef void offer(Service offered) noexcept:
    service.serve, service.leave, service.catch_up = offered.serve, offered.leave, offered.catch_up
    service.glance = offered.glance
    release(<i64 *>&service.enter, <i64>offered.enter)  # last: a thread without the GIL may be in `start_serving`
    pthread_atfork(NULL, NULL, withdraw_service)


cdef void withdraw_service() noexcept nogil:
    """A forked child shares its parent's rings, and would apply their requests to its own copy of the memory."""
    service.enter = service.catch_up = NULL


cdef int pause(Waiter *waiter, Progress progress, int rank) except -1 nogil:
    """Return whether a waiter without the GIL must now take it."""
    cdef int needs_gil = False
    waiter.turns += 1
    if not waiter.began:
        waiter.began = waiter.active = waiter.progressed = waiter.checked = waiter.watched = now()
        waiter.flowed = waiter.shy_until = 0
        if waiter.bell or may_serve(waiter):
            start_serving(waiter, waiter.began)
    elif not has_plain_condition(waiter) and may_serve(waiter):
        start_serving(waiter)
    if waiter.serving and service.serve():
        stay_awake(waiter)
    if waiter.turns < 256 and waiter.turns & 15 and waiter.fd < 0:
        relax()
    else:
        needs_gil = spin_or_rest(waiter, progress, rank)
    if not has_plain_condition(waiter):
        stop_serving(waiter)
    return needs_gil


cdef inline bint has_plain_condition(const Waiter *waiter) noexcept nogil:
    """Otherwise the caller may run bytecode, or another wait, between two pauses."""
    return waiter.bell != NULL or waiter.fd >= 0


cdef int spin_or_rest(Waiter *waiter, Progress progress, int rank) except -1 nogil:
    cdef i64 time = now()
    if not waiter.active:
        waiter.active = time
        if may_serve(waiter):
            start_serving(waiter)
    if time - waiter.began < (SPIN_OVERSUBSCRIBED if progress.oversubscribed else SPIN_WITH_GIL):
        relax()
        return 0
    waiter.turns = 256
    cdef i64 idle = time - max(waiter.active, waiter.flowed)
    cdef bint shy = progress.oversubscribed or time < waiter.shy_until
    cdef bint sleepy = shy and idle >= (SPIN_NATIVE if progress.native_windows else YIELD_OVERSUBSCRIBED)
    cdef i64 nap = min(max(idle // 8, <i64>SHORTEST_SLEEP), <i64>LONGEST_SLEEP)
    cdef int patience
    cdef bint yields = progress.oversubscribed or not waiter.has_gil or time - waiter.active >= SPIN
    if time - waiter.active >= SPIN or not may_serve(waiter):
        stop_serving(waiter, rests=True)
    if time - waiter.progressed >= PROGRESS_EVERY or progress.native_windows or idle >= SPIN or waiter.flowed:
        if waiter.has_gil:
            patience = 1 + nap // SLEEP_A_CALL if sleepy and waiter.shy_until != NEVER else 1
            make_progress(waiter, progress, rank, patience)
        elif time - waiter.began >= (CHECK_EVERY if drive_without_gil(progress) and not PyGILState_Check() else SPIN):
            return True  # soon if its compiled caller holds the GIL all the same, which another thread may need
        else:
            waiter.progressed = time
    time = now()
    cdef void *thread = release_gil(waiter.has_gil)
    if sleepy:
        sleep(waiter, nap)
    elif yields:
        sched_yield()
    take_gil_back(thread)
    if not sleepy and now() - time >= DISPLACED:  # a yield alone leaves some schedulers sharing the processor evenly
        waiter.shy_until = max(waiter.shy_until, now() + SHY)
    return waiter.has_gil and not waiter.serving and run_handlers()


cdef int run_handlers() except -1 with gil:
    """Now, or else a call that then succeeds would seem to have been interrupted."""
    return PyErr_CheckSignals() if signals.may_run_python() else 0


cdef struct Duty:
    Waiter *waiter
    void *progress
    int rank, patience
    i64 time


cdef int make_progress(Waiter *waiter, Progress progress, int rank, int patience) except -1 with gil:
    """All that a pause does in Python."""
    cdef bint was_serving = waiter.serving
    cdef i64 time = now()
    cdef Duty duty = Duty(waiter, <void *>progress, rank, patience, time)
    stop_serving(waiter)
    if time - waiter.began >= OVERDUE:
        if signals.overdue():
            refuse_handler()
        signals.run_anyway(run_python, &duty)
    elif signals.may_run_python():
        run_python(&duty)
    if was_serving and is_only_thread():
        start_serving(waiter)
    return 0


cdef int run_python(void *argument) except -1:
    cdef const Duty *duty = <Duty *>argument
    cdef Waiter *waiter = duty.waiter
    cdef Progress progress = <Progress>duty.progress
    PyErr_CheckSignals()
    if waiter.progressed - waiter.began < SPIN <= duty.time - waiter.began and is_background_thread():
        waiter.shy_until = NEVER
    waiter.progressed = duty.time
    if give_progress(progress, duty.patience):
        waiter.flowed = now()
    if duty.time - waiter.checked >= CHECK_EVERY:
        waiter.checked = duty.time
        progress.check(duty.rank, (duty.time - waiter.began) / 1e9)
        leave_if_abandoned()
    if duty.time - waiter.began >= watched_from and duty.time - waiter.watched >= WATCH_EVERY:
        waiter.watched = duty.time
        cause = <object>waiter.cause if waiter.cause else None
        watcher(progress, duty.rank, cause, waiter.word if waiter.cause else 0, waiter.began)
    return 0


def seconds_since(i64 time):
    return (now() - time) / 1e9


def watch_long_waits(function, double seconds):
    """Have waits that have lasted so long keep calling `function(progress, rank, cause, word, began)`."""
    global watcher, watched_from
    watcher, watched_from = function, <i64>(seconds * 1e9)


cdef int refuse_handler() except -1:
    raise Error(MPI.ERR_OTHER, "a signal handler cannot wait here: the call that it has interrupted holds a lock")


cpdef bint is_background_thread() except -1:
    """Whether this thread is one of the package's own."""
    return threading.current_thread().name.startswith("osc_rdma ")


cdef bint drive_without_gil(Progress progress) noexcept nogil:
    """`Progress.drive`, for any thread. False if the MPI doesn't allow that."""
    cdef i64[16] status
    cdef int flag = False
    if progress.probes_world and finalized(&flag) == 0 and not flag:
        iprobe(0, UNUSUAL_TAG, WORLD, &flag, status)
    return progress.probes_world


cdef bint give_progress(Progress progress, int patience) except -1:
    """Call MPI until `patience` calls in a row have found no work. Return whether messages seem to flow.

    MPI doesn't say whether a call did anything, but one that did takes longer. So does the first, on cold caches.
    """
    cdef i64 began = now(), before = began, after
    cdef int idle_calls = 0
    cdef bint flows = False
    cdef long thread = PyThread_get_thread_ident()
    # The measure of an idle call creeps up, because that gets slower as MPI gains connections.
    cdef i64 quickest = progress.quickest + progress.quickest // 64 + 1 if progress.timed == thread else LONGEST_BURST
    while idle_calls < patience and before - began < LONGEST_BURST:
        progress.drive()
        after = now()
        quickest = min(quickest, after - before)
        if after - before <= 3 * quickest:
            idle_calls += 1
        elif before != began:
            flows = True
            idle_calls = 0
            patience = max(patience, <int>PATIENCE)
        before = after
    progress.quickest, progress.timed = quickest, thread
    return flows


cdef inline i64 coarse_now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time)
    return time.tv_sec * <i64>1_000_000_000 + time.tv_nsec


cdef int look_at_clock(Progress progress, bint eager) except -1:
    """Give progress once a tick of the coarse clock, and after many calls; `eager`: transfers need it, so after few.

    A loop that sleeps comes here at every call, and a hot one seldom.
    """
    global poll_due
    glance()
    cdef i64 time = coarse_now()
    if progress.stride == LONGEST_STRIDE:
        progress.pauses = 0
    elif time != progress.looked:
        progress.pauses = min(progress.pauses + 1, <int>SLOW_LOOP)
    cdef bint is_slow_loop = progress.pauses == SLOW_LOOP
    progress.calls += progress.stride
    progress.stride = min(2 * progress.stride, <int>LONGEST_STRIDE) if time == progress.looked else 1
    progress.countdown = progress.stride
    progress.looked = time
    if time > poll_due:
        progress.calls = 0
        give_progress(progress, PATIENCE if is_slow_loop and is_only_thread() else 1)
        poll_due = coarse_now()
        if not is_only_thread():  # progress lets go of the GIL, and getting it back can take milliseconds
            poll_due += min(8 * (poll_due - time), <i64>LONGEST_POLL_GAP)
    elif progress.calls >= (POLL_EVERY_EAGER if eager else POLL_EVERY):
        progress.calls = 0
        if eager:
            progress.drive()
        elif is_only_thread():
            give_progress(progress, 1)
    return 0


cdef void watch(Waiter *waiter, Bell *bell, int fd, i64 *watchers) noexcept nogil:
    """From now on sleep on this bell or this descriptor, and count among those `watchers`."""
    if waiter.watchers != watchers:
        stop_watching(waiter)
        fetch_add(watchers, 1)
        waiter.bell, waiter.fd, waiter.watchers = bell, fd, watchers


cdef inline void stop_watching(Waiter *waiter) noexcept nogil:
    if waiter.watchers:
        fetch_add(waiter.watchers, -1)
    if waiter.sleeping:
        fetch_add(&waiter.bell.sleepers, -1)
    waiter.watchers, waiter.sleeping = NULL, False


cdef void end(Waiter *waiter) noexcept nogil:
    stop_watching(waiter)
    stop_serving(waiter)


cdef void spin_while_set(const i64 *word, i64 mask, int turns) noexcept nogil:
    """A wait too short for anything but serving requests, which whoever is to clear the word may need."""
    cdef Waiter waiter
    begin(&waiter, NULL)
    start_serving(&waiter)
    while turns and peek(word) & mask:
        turns -= 1
        if not (waiter.serving and service.serve()):
            relax()
    stop_serving(&waiter)


cdef void serve_arrived() noexcept nogil:
    """For a call that tests instead of waiting: requests that have reached this process take effect first."""
    if service.catch_up:
        service.catch_up()


cdef void glance() noexcept nogil:
    """Between calls that don't wait: serve the requests that need no system call to be found."""
    if acquire(<i64 *>&service.enter):
        service.glance()


cdef inline bint is_only_thread() noexcept nogil:
    """Otherwise a waiter that lets go of the GIL may not get it back for long, and must not count as a server."""
    cdef void *thread = PyThreadState_Get()
    return PyInterpreterState_ThreadHead(PyInterpreterState_Get()) == thread and PyThreadState_Next(thread) == NULL


cdef inline bint may_serve(const Waiter *waiter) noexcept nogil:
    return not waiter.has_gil or is_only_thread()


cdef inline void start_serving(Waiter *waiter, i64 time=0) noexcept nogil:
    if acquire(<i64 *>&service.enter) and not waiter.serving:
        waiter.serving = True
        service.enter(time or now())


cdef inline void stop_serving(Waiter *waiter, bint rests=False) noexcept nogil:
    if waiter.serving:
        waiter.serving = False
        service.leave(rests)


cdef void sleep(Waiter *waiter, i64 nanoseconds) noexcept nogil:
    cdef timespec limit
    cdef pollfd descriptor
    stop_serving(waiter, rests=True)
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


def until(condition, Progress progress not None, int rank=ANYONE, cause=None):
    """Wait until `condition()` is true, and return its value."""
    cdef Waiter waiter
    begin(&waiter, NULL)
    waiter.cause, waiter.word = <PyObject *>cause, 0
    try:
        while not (value := condition()):
            waiter.turns |= 15  # the condition costs more than the clock
            pause(&waiter, progress, rank)
    finally:
        end(&waiter)
    return value
