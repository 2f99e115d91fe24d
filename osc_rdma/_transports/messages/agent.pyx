"""The agent: the one thread that serves this process's requests while the program does anything else.

It never takes the GIL and never calls MPI. It spins for a moment after work, and otherwise sleeps. It runs until the
process ends, which is after MPI's finalisation, and so after every peer is done. A thread that waits stands in for it:
in a window call, or in an MPI that lets us join its polling. Requests come from rings.pyx, sockets.pyx and fabrics.
"""

import os

from libc.errno cimport errno
from posix.resource cimport PRIO_PROCESS, getpriority
from posix.time cimport timespec
from posix.unistd cimport read, write

from osc_rdma._memory.files cimport inode_of
from osc_rdma._memory.segments cimport forked
from osc_rdma._system cimport progress_hook
from osc_rdma._system.atomics cimport acquire, exchange, fence, fetch_add, load, now, peek, poke, relax, release
from osc_rdma._system.linux cimport (
    CPU_CLR, CPU_COUNT, CPU_SET, POLLIN, cpu_set_t, ppoll, sched_getcpu, sched_setaffinity, schedule, set_errno,
)
from osc_rdma._system.threads cimport start_thread
from osc_rdma._system.wait cimport Service, offer
from osc_rdma._transports.messages cimport lock_proxy, rings, sockets
from osc_rdma._transports.messages.exposures cimport (
    has_exposures, has_server, lock_out_servers, stop_serving, try_serving,
)
from osc_rdma._transports.messages.link cimport tick, ticker
from osc_rdma._transports.messages.poll_hook cimport (
    LONG_WAIT, PollHook, begin_poll, end_poll, excuse_gap, length_of_wait,
)
from osc_rdma._transports.messages.port cimport Port, wake
from osc_rdma._transports.messages.server cimport FOR_LOCK
from osc_rdma._transports.messages.spin_backoff cimport Backoff, note_catch, note_miss, note_skip

from osc_rdma._system.limits import refusal

cdef enum:  # nanoseconds
    SPIN = 50_000
    SPIN_CONFINED = 20_000  # on the program's only processor
    SPIN_OVERSUBSCRIBED = 2_000
    SPIN_IN_MPI = 3_000     # for a further request, before the MPI polls again
    TURN_IN_MPI = 30_000    # for a run of them
    STAND_BACK = 500_000
    WAIT_GAP = 100_000    # a thread that begins waits more often than this serves in our place
    RUN_GAP = 30_000      # from the start of one wait of a run to that of the next
    FIRST_TURN = 100_000  # see `give_way`
    RETRY = 100_000
    TICK = 1_000_000
    TICK_ON = 50_000_000  # after the last request: waking the agent for each batch would cost more
    SWEEP = 200_000_000
    SLICE = 100_000       # a short time slice lets the agent in at once, beside a thread that computes

cdef enum:
    RUN = 4  # waits

cdef int pipe = -1  # a byte in it wakes the agent
cdef int nice = 0
cdef i64 spin = SPIN
cdef Port *port = NULL  # until the agent starts
cdef i64 waits = 0      # that the program's threads have begun
cdef i64 waiters = 0, waits_in_run = 0, last_wait = 0
cdef i64 turn = 0       # see `give_way`
cdef cpu_set_t allowed
cdef Fabrics fabrics
cdef i64 has_fabrics = 0
cdef PollHook hook
cdef Backoff backoff_in_mpi
cdef i64 runs_in_mpi = 0
cdef i64 will_look = 0  # the agent is awake, or will be within a `TICK`


cdef void watch(Fabrics offered) noexcept:
    global fabrics
    fabrics = offered
    release(&has_fabrics, 1)  # pairs with the acquire before each use of `fabrics`
    interrupt_sleep()


cdef void call_server() noexcept nogil:
    wake(port, pipe)


cpdef void interrupt_sleep() noexcept nogil:
    """Make the agent look at what has changed."""
    write(pipe, b"r", 1)


cdef bint has_requests() noexcept nogil:
    """Whether a ring or a fabric holds requests that can be served. This needs no lock, and may err towards yes."""
    return (acquire(&has_fabrics) and fabrics.has_requests()) or rings.has_ring_requests()


cdef bint serve_proxies() noexcept nogil:
    """Under the server lock. No request tells them that a neighbour has released a lock, so the agent keeps looking."""
    if not peek(&lock_proxy.waiting):
        return False
    cdef bint worked = lock_proxy.grant_locks()
    fence()  # pairs with the one in `sleep`
    if peek(&lock_proxy.waiting) and not peek(&will_look) and not exchange(&will_look, 1):
        interrupt_sleep()
    return worked


cdef bint serve_all(bint accept) noexcept nogil:
    cdef bint with_sockets = acquire(&sockets.epoll) >= 0 and (accept or peek(&sockets.sessions))
    cdef bint with_fabrics = acquire(&has_fabrics)
    cdef bint is_due = with_sockets or with_fabrics or peek(&rings.stall) or peek(&lock_proxy.waiting) or has_requests()
    if not is_due or not try_serving():
        return False
    cdef bint worked = rings.serve_rings()
    if with_sockets:
        worked |= sockets.serve_sockets()
    if with_fabrics:
        worked |= fabrics.serve()
    worked |= serve_proxies()
    stop_serving()
    return worked


# A thread that waits in a window call

cdef inline void set_attended(bint is_attended) noexcept nogil:
    if peek(&port.is_attended) != is_attended:  # or else the line that all origins read stays in their caches
        poke(&port.is_attended, is_attended)


cdef void enter_waiter(i64 time) noexcept nogil:
    poke(&waits_in_run, peek(&waits_in_run) + 1 if time - peek(&last_wait) < RUN_GAP else 0)
    poke(&last_wait, time)
    if peek(&waits_in_run) >= RUN:
        poke(&turn, FIRST_TURN)
    fetch_add(&waiters, 1)
    poke(&waits, peek(&waits) + 1)
    fetch_add(&port.servers, 1)
    set_attended(True)


cdef bint serve_as_waiter() noexcept nogil:
    return serve_all(False)


cdef void leave_waiter(bint rests) noexcept nogil:
    """Amid a run of waits the port stays attended, since the next will come sooner than the agent could."""
    if fetch_add(&waiters, -1) == 1 and (rests or peek(&waits_in_run) < RUN):
        set_attended(False)
    fetch_add(&port.servers, -1)
    fence()  # pairs with those in `wake` and `link.send_batch`
    glance()
    if has_leftovers():
        call_server()


cdef void attend() noexcept nogil:
    """Count as a run of waits, amid a stream that has none: so this thread serves the rings, and not the agent."""
    if not forked:
        enter_waiter(now())
        poke(&waits_in_run, max(peek(&waits_in_run), <i64>RUN))
        leave_waiter(False)


cdef inline bint has_leftovers() noexcept nogil:
    """Whether a pass has left work behind, for which no origin will wake the agent."""
    return peek(&rings.stall) or peek(&sockets.stalled) or (acquire(&has_fabrics) and fabrics.has_requests())


cdef void note_large_copy(i64 time) noexcept nogil:
    poke(&port.copied, time)


cdef void glance() noexcept nogil:
    """Serve what is known to have come. The origin of any later request sees to a server itself."""
    if has_requests():
        if not serve_all(False) or has_leftovers():
            call_server()
    elif peek(&lock_proxy.waiting) and try_serving():
        serve_proxies()
        stop_serving()


cdef void catch_up() noexcept nogil:
    """Another server may have taken a request and not yet done it, so its pass must end first."""
    lock_out_servers()
    rings.serve_rings()
    if peek(&sockets.sessions):
        sockets.serve_events()
    if acquire(&has_fabrics):
        fabrics.serve()
    serve_proxies()
    stop_serving()
    if has_requests() or has_leftovers():
        call_server()


# A thread that waits in the MPI

cdef inline void count_poll() noexcept nogil:
    poke(&port.polls, peek(&port.polls) + 1)


cdef bint serve_run() noexcept nogil:
    """A turn of the MPI's own polling takes as long as a request, so in a dense run it is put off."""
    if not serve_all(False):
        return False
    poke(&runs_in_mpi, peek(&runs_in_mpi) + 1)
    if backoff_in_mpi.skips_left:
        note_skip(&backoff_in_mpi)
        return True
    cdef i64 time, began = now(), worked = began
    while (time := now()) - began < TURN_IN_MPI:
        count_poll()
        if serve_all(False):
            note_catch(&backoff_in_mpi)
            worked = now()
        elif time - worked > SPIN_IN_MPI:
            note_miss(&backoff_in_mpi)
            break
    return True


cdef bint serve_in_mpi() noexcept nogil:
    cdef int error = errno
    count_poll()
    if not begin_poll(&hook):
        return False
    end_poll(&hook, serve_run())
    set_errno(error)
    return True


def count_runs_in_mpi():
    """How often a thread that waited in the MPI has served requests."""
    return peek(&runs_in_mpi)


# The agent's own thread

cdef void stand_back(i64 nanoseconds) noexcept nogil:
    """Sleep deaf to requests. We still count as a server, so no origin tries to wake us."""
    cdef timespec limit
    limit.tv_sec, limit.tv_nsec = 0, nanoseconds
    ppoll(NULL, 0, &limit, NULL)


cdef inline bint give_way(i64 busy_for) noexcept nogil:
    """After a `turn`, let a program that has made a run of waits have its only processor, in case it would go on.

    A dense stream of requests never lets us sleep, and would keep it from serving them for whole time slices.
    If it computes instead, the turns soon grow too long to matter.
    """
    if not (peek(&port.is_confined) and 0 < peek(&turn) < busy_for):
        return False
    poke(&turn, 4 * busy_for)
    stand_back(RUN_GAP)
    return True


cdef void avoid_origin() noexcept nogil:
    """Move off the processor of the origin, which spins while it waits for us."""
    cdef cpu_set_t others = allowed
    cdef int cpu = sched_getcpu()
    if cpu + 1 == peek(&rings.origin_cpu) and spin == SPIN and CPU_COUNT(&others) > 1:
        CPU_CLR(cpu, &others)
        sched_setaffinity(0, sizeof(others), &others)


cdef bint sleep(i64 idle, bint relieved) noexcept nogil:
    """Return whether a fabric has woken us. One without a card then moves data that no completion tells of."""
    cdef pollfd[2 + MOST_FABRICS] descriptors
    cdef i64 index, for_fabrics
    cdef bint by_fabric = False
    cdef timespec limit
    cdef char[64] drained
    descriptors[0] = pollfd(pipe, POLLIN, 0)
    descriptors[1] = pollfd(acquire(&sockets.epoll), POLLIN, 0)
    for index in range(2, 2 + MOST_FABRICS):
        descriptors[index] = pollfd(-1, POLLIN, 0)
    poke(&port.woken, 0)
    poke(&will_look, 0)
    fetch_add(&port.servers, -1)
    fence()  # pairs with those in `wake` and `serve_proxies`
    cdef bint is_locked_out = has_server() and not peek(&waiters)  # we may have taken that thread's processor
    cdef i64 nanoseconds = RETRY if is_locked_out else sleep_limit(idle)
    if relieved and peek(&sockets.sessions):
        # A waiter is reading the sockets, and each message would wake us for nothing.
        descriptors[1].fd, nanoseconds = -1, STAND_BACK
    if acquire(&has_fabrics) and (for_fabrics := fabrics.before_sleep(&descriptors[2], idle)) != FOREVER:
        nanoseconds = for_fabrics if nanoseconds == FOREVER else min(nanoseconds, for_fabrics)
    if nanoseconds != FOREVER and nanoseconds <= TICK:
        poke(&will_look, 1)
    if is_locked_out or peek(&waiters) or not has_requests():
        limit.tv_sec, limit.tv_nsec = 0, nanoseconds
        ppoll(descriptors, 2 + MOST_FABRICS, NULL if nanoseconds == FOREVER else &limit, NULL)
        if descriptors[0].revents:
            read(pipe, drained, sizeof(drained))
    fetch_add(&port.servers, 1)
    poke(&will_look, 1)
    for index in range(2, 2 + MOST_FABRICS):
        by_fabric |= descriptors[index].revents != 0
    return by_fabric


cdef i64 sleep_limit(i64 idle) noexcept nogil:
    cdef bint is_stalled = peek(&rings.stall) == FOR_LOCK or peek(&sockets.stalled)
    if is_stalled and idle < TICK_ON:
        return RETRY
    if peek(&lock_proxy.waiting):
        return min(max(idle // 8, <i64>RETRY), <i64>TICK)
    if is_stalled:
        return 10 * TICK
    if peek(&ticker.ticking):
        return TICK
    return SWEEP if peek(&rings.stall) else FOREVER


cdef void *run(void *unused) noexcept nogil:
    cdef i64 time, worked = 0  # now, and when a request was last served
    cdef i64 busy_since = 0    # when the requests began to follow each other closely
    cdef i64 next_tick = 0, needed = 0  # and when a tick last found work
    cdef i64 waits_seen = 0, counted = 0  # `waits`, and when it was read
    cdef i64 waited  # how long a thread has been polling in the MPI
    cdef bint often = False, is_spinning = False, is_waiting, relieved
    cdef Backoff backoff = Backoff(0, 0)
    sched_setaffinity(0, sizeof(allowed), &allowed)
    if schedule(nice, SLICE):
        schedule(getpriority(PRIO_PROCESS, 0), SLICE)
    fetch_add(&port.servers, 1)
    while True:
        waited = length_of_wait(&hook, time := now())
        if serve_all(True):
            busy_since = time if time - worked > SPIN_CONFINED else busy_since
            worked = time = now()
            poke(&hook.requested, time)
            if is_spinning:
                note_catch(&backoff)
            avoid_origin()
            if give_way(time - busy_since):
                continue
        if time >= next_tick and peek(&ticker.ticking):
            next_tick = time + TICK
            if exchange(&ticker.busy, 0) | tick():
                needed = time
            elif time - needed > TICK_ON:
                exchange(&ticker.ticking, 0)
                if load(&ticker.busy):
                    poke(&ticker.ticking, 1)
        if time - counted >= WAIT_GAP:
            often = (peek(&waits) - waits_seen) * WAIT_GAP >= time - counted
            waits_seen, counted = peek(&waits), time
        if waited >= LONG_WAIT:
            excuse_gap(&hook)
            stand_back(min(waited // 2, <i64>STAND_BACK))
            continue
        # A waiting thread serves faster than we do, and may need this processor.
        is_waiting = peek(&waiters) or (peek(&waits_in_run) >= RUN and time - peek(&last_wait) < RUN_GAP)
        relieved = often or is_waiting or (acquire(&has_fabrics) and fabrics.is_in_use())
        if not is_waiting and (worked == time or not often):  # the program has turned to something else
            set_attended(False)
        if time - worked < spin and not relieved and not backoff.skips_left:
            is_spinning = True
            relax()
            continue
        if is_spinning and not relieved:
            note_miss(&backoff)
        else:
            note_skip(&backoff)
        is_spinning = False
        if waited:
            excuse_gap(&hook)
        if sleep(time - worked, relieved):
            worked = now()


def start(int niceness, cpus, int host_ranks, bint oversubscribed):
    """Start the agent on these processors, unless it runs. Return the descriptor and the inode of this process's port.
    """
    global spin
    if oversubscribed:
        spin = SPIN_OVERSUBSCRIBED
    elif len(cpus) == 1:
        spin = min(spin, <i64>SPIN_CONFINED)
    if port == NULL:
        launch(niceness, cpus, host_ranks)
        poke(&port.is_confined, len(cpus) == 1)
    return rings.file, inode_of(rings.file)


cdef int launch(int niceness, cpus, int host_ranks) except -1:
    """After a failure, the next call goes on from there."""
    global pipe, port, nice
    if pipe < 0:
        reading, writing = os.pipe2(os.O_CLOEXEC)
        os.close(writing)
        with open(reading, "rb"):  # one descriptor for both ends, so that a neighbour's write never raises SIGPIPE
            pipe = os.open(f"/proc/self/fd/{reading}", os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC)
    for cpu in cpus:
        CPU_SET(cpu, &allowed)
    nice = niceness
    port = rings.open_port(host_ranks)
    port.pipe, port.pipe_inode = pipe, inode_of(pipe)
    ticker.pipe = pipe
    cdef int error = start_thread("osc_rdma agent", run, NULL)
    if error:
        port = NULL
        raise refusal(error, "start the agent")
    offer(Service(enter_waiter, serve_as_waiter, leave_waiter, catch_up, glance))
    return progress_hook.install(serve_in_mpi, has_exposures)
