"""The agent: the one thread that serves this process's requests while the program does anything else.

It never takes the GIL and never calls MPI. It spins for a moment after work, and otherwise sleeps. It runs until the
process ends, which is after MPI's finalisation, and so after every peer is done. A thread that waits stands in for it.
"""

import os

from libc.stdlib cimport calloc
from posix.resource cimport PRIO_PROCESS, getpriority
from posix.time cimport timespec
from posix.unistd cimport read

from osc_rdma._system.atomics cimport (
    acquire, exchange, fence, fetch_add, i64, load, now, peek, poke, relax, release, ring,
)
from osc_rdma._system.linux cimport (
    CPU_CLR, CPU_COUNT, POLLIN, block_signals, cpu_set_t, pollfd, ppoll, pthread_create, pthread_detach,
    pthread_setname_np, pthread_t, sched_getaffinity, sched_getcpu, sched_setaffinity, schedule,
)
from osc_rdma._system.wait cimport Service, offer
from osc_rdma._transports.messages.exposures cimport stop_serving, try_serving
from osc_rdma._transports.messages.format cimport Slot, replies_of, requests_of, slot_size
from osc_rdma._transports.messages.link cimport Ticker, tick, ticker_state, wake
from osc_rdma._transports.messages.port cimport MAX_LINKS, Port, slot_of
from osc_rdma._transports.messages.server cimport FOR_LOCK, RUNNING, Session, serve
from osc_rdma._transports.messages.sockets cimport Sockets, serve_sockets, sockets_state
from osc_rdma._transports.messages.stream cimport is_unread, open_rings

from osc_rdma._memory.heap import Allocation

cdef enum:  # nanoseconds
    SPIN = 50_000
    SPIN_CROWDED = 2_000
    STAND_BACK = 500_000
    WAIT_GAP = 100_000    # a thread that begins waits more often than this serves in our place
    RETRY = 100_000
    TICK = 1_000_000
    TICK_ON = 50_000_000  # after the last request: waking the agent for each batch would cost more
    SWEEP = 200_000_000
    SLICE = 100_000       # a short time slice lets the agent in at once, beside a thread that computes
    FOREVER = -1

cdef int[2] pipe = [-1, -1]
cdef int nice = 0
cdef i64 spin = SPIN
cdef Port no_port
cdef Port *port = &no_port
cdef object port_memory = None
cdef Session *sessions = NULL
cdef i64 opened = 0
cdef i64 ring_stall = RUNNING
cdef i64 origin_cpu = 0  # of the origin last served, plus one
cdef i64 waiters = 0, waits = 0
cdef Sockets *sockets = sockets_state()
cdef Ticker *ticker = ticker_state()
cdef cpu_set_t allowed


cdef bint serve_rings() noexcept nogil:
    global opened, origin_cpu
    cdef i64 index, stall = RUNNING
    cdef Slot *slot
    cdef Session *session
    cdef bint worked = False
    while opened < min(acquire(&port.links), <i64>MAX_LINKS):
        slot = slot_of(port, opened)
        open_rings(&sessions[opened].stream, replies_of(slot, port.capacity), requests_of(slot), port.capacity)
        sessions[opened].slot = slot
        release(&opened, opened + 1)  # pairs with the acquire in `has_requests`
    for index in range(opened):
        session = &sessions[index]
        if session.stall == RUNNING and not is_unread(&session.stream):
            continue
        if serve(session):
            worked = True
            slot = slot_of(port, index)
            origin_cpu = peek(&slot.origin_cpu)
            fence()
            ring(&slot.bell)
        stall = max(stall, <i64>session.stall)
    poke(&ring_stall, stall)
    return worked


cdef bint has_requests() noexcept nogil:
    """Whether a ring holds requests that can be served. This needs no lock, and may err towards yes."""
    cdef i64 index, count = acquire(&opened)
    for index in range(count):
        if is_unread(&sessions[index].stream):
            if sessions[index].stall == RUNNING and not sessions[index].stream.error:
                return True
    return count < min(peek(&port.links), <i64>MAX_LINKS)


cdef bint serve_all(bint accept) noexcept nogil:
    cdef bint with_sockets = sockets.epoll >= 0 and (accept or sockets.sessions)
    if not (with_sockets or peek(&ring_stall) or has_requests()) or not try_serving():
        return False
    cdef bint worked = serve_rings()
    if with_sockets:
        worked |= serve_sockets()
    stop_serving()
    return worked


cdef void enter_waiter() noexcept nogil:
    fetch_add(&waiters, 1)
    poke(&waits, peek(&waits) + 1)
    fetch_add(&port.servers, 1)


cdef bint serve_as_waiter() noexcept nogil:
    return serve_all(False)


cdef void leave_waiter() noexcept nogil:
    fetch_add(&waiters, -1)
    fetch_add(&port.servers, -1)
    fence()  # pairs with the one in `wake`
    if has_requests():
        serve_all(False)
    if has_requests() or peek(&ring_stall) or sockets.stalled:
        wake(port, pipe[1])


cdef void avoid_origin() noexcept nogil:
    """Move off the processor of the origin, which spins while it waits for us."""
    cdef cpu_set_t others = allowed
    cdef int cpu = sched_getcpu()
    if cpu + 1 == origin_cpu and spin == SPIN and CPU_COUNT(&others) > 1:
        CPU_CLR(cpu, &others)
        sched_setaffinity(0, sizeof(others), &others)


cdef void sleep(i64 idle, bint relieved) noexcept nogil:
    cdef pollfd[2] descriptors
    cdef timespec limit
    cdef char[64] drained
    descriptors[0] = pollfd(pipe[0], POLLIN, 0)
    descriptors[1] = pollfd(sockets.epoll, POLLIN, 0)
    poke(&port.woken, 0)
    fetch_add(&port.servers, -1)
    fence()  # pairs with the one in `wake`
    cdef i64 nanoseconds = sleep_limit(idle)
    if relieved and sockets.sessions:
        # A waiter is reading the sockets, and each message would wake us for nothing.
        descriptors[1].fd, nanoseconds = -1, STAND_BACK
    if peek(&waiters) or not has_requests():
        limit.tv_sec, limit.tv_nsec = 0, nanoseconds
        ppoll(descriptors, 2, NULL if nanoseconds == FOREVER else &limit, NULL)
        if descriptors[0].revents:
            read(pipe[0], drained, sizeof(drained))
    fetch_add(&port.servers, 1)


cdef i64 sleep_limit(i64 idle) noexcept nogil:
    if peek(&ring_stall) == FOR_LOCK or sockets.stalled:
        return RETRY if idle < TICK_ON else 10 * TICK
    if peek(&ticker.ticking):
        return TICK
    return SWEEP if peek(&ring_stall) else FOREVER


cdef void *run(void *unused) noexcept nogil:
    cdef i64 time, worked = 0, next_tick = 0, needed = 0, waits_seen = 0, counted = 0
    cdef bint often = False, relieved
    block_signals()
    if schedule(nice, SLICE):
        schedule(getpriority(PRIO_PROCESS, 0), SLICE)
    fetch_add(&port.servers, 1)
    while True:
        if serve_all(True):
            worked = time = now()
            avoid_origin()
        else:
            time = now()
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
        # A waiting thread serves faster than we do, and may need this processor.
        relieved = often or peek(&waiters)
        if time - worked < spin and not relieved:
            relax()
        else:
            sleep(time - worked, relieved)


def start(int niceness, int host_ranks, bint crowded):
    """Start the agent, unless it runs, and return the address of this process's port.

    The rings shrink as the host's ranks grow, so a rank that all of them reach has about 16 MiB of rings.
    """
    global port, port_memory, sessions, nice, spin
    cdef pthread_t thread
    cdef i64 capacity = 1 << 19
    if crowded:
        spin = SPIN_CROWDED
    if port != &no_port:
        return <i64>port
    while capacity > 1 << 15 and capacity * host_ranks > 1 << 23:
        capacity //= 2
    if port_memory is None:
        port_memory = Allocation(sizeof(Port) + MAX_LINKS * slot_size(capacity), 4096)
        (<Port *><i64>port_memory.address).capacity = capacity
    if sessions == NULL:
        sessions = <Session *>calloc(MAX_LINKS, sizeof(Session))
        if sessions == NULL:
            raise MemoryError("no memory for the agent")
    if pipe[0] < 0:
        pipe[0], pipe[1] = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    sched_getaffinity(0, sizeof(allowed), &allowed)
    port = <Port *><i64>port_memory.address
    port.pipe = ticker.pipe = pipe[1]
    nice = niceness
    cdef int error = pthread_create(&thread, NULL, run, NULL)
    if error:
        port = &no_port
        raise OSError(error, f"cannot start the agent: {os.strerror(error)}")
    pthread_setname_np(thread, "osc_rdma agent")
    pthread_detach(thread)
    offer(Service(enter_waiter, serve_as_waiter, leave_waiter))
    return <i64>port


def rouse():
    """Make the agent look at what has changed: a new listener."""
    os.write(pipe[1], b"r")
