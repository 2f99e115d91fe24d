"""The target's side of `ofi`: serve the channels that have requests, and tell the agent how it may sleep.

The agent sleeps on the completion queues. A thread of the program that uses a fabric takes completions too, so each of
those would wake the agent for nothing. It therefore naps, deaf, while the fabric is in use. It sleeps without a limit
only if nobody has used a fabric since it last looked, and the next use wakes it.
"""

from libc.errno cimport ENOMEM
from libc.stdlib cimport calloc, free

from osc_rdma._system.atomics cimport exchange, i64, load, now, peek, poke
from osc_rdma._system.linux cimport pollfd
from osc_rdma._transports.messages.agent cimport FOREVER, MOST_FABRICS, Fabrics, call_server, interrupt_sleep, watch
from osc_rdma._transports.messages.server cimport RUNNING, Session, end_session, serve
from osc_rdma._transports.messages.stream cimport CLOSED, close_stream, open_stream
from osc_rdma._transports.ofi.channels cimport Channel, close_channel, fail, mark_ready, owing, progress, ready
from osc_rdma._transports.ofi.posting cimport agent, lock, pthread_self, unlock, used, watch_uses
from osc_rdma._transports.ofi.region_keys cimport lend

cdef enum:  # nanoseconds
    IN_USE = 50_000  # since the last use
    STAND_BACK = 500_000
    SHORTEST_NAP = 20_000
    LONGEST_NAP = 500_000

cdef (Fabric *)[MOST_FABRICS] fabrics
cdef int count = 0
cdef Channel *stalled = NULL  # their sessions wait for a lock or for room; they count as `is_ready`
cdef i64 sleeps_deeply = 0


cdef bint has_ready() noexcept nogil:
    """This needs no lock."""
    return peek(<i64 *>&ready) != 0


cdef void after_use() noexcept nogil:
    if load(&sleeps_deeply) and exchange(&sleeps_deeply, 0):  # it was set under the lock
        interrupt_sleep()
    elif has_ready():
        call_server()


cdef bint is_in_use() noexcept nogil:
    return now() - peek(&used) < IN_USE


cdef Session *session_of(Channel *channel) noexcept nogil:
    cdef Session *session = <Session *>channel.session
    if session == NULL and (session := <Session *>calloc(1, sizeof(Session))) != NULL:
        channel.session, channel.wire.lend = session, lend
        if not open_stream(&session.stream, -1, &channel.wire):
            session.stream.error = ENOMEM
    return session


cdef bint attend(Channel *channel) noexcept nogil:
    global stalled
    cdef Session *session = session_of(channel)
    cdef bint worked = session and serve(session)
    cdef int error = session.stream.error if session else ENOMEM
    if not lock():
        return False
    if error and error != CLOSED:
        fail(channel, error)
    channel.is_ready = False
    if error:
        close_channel(channel)
    elif session.stall != RUNNING:
        channel.is_ready = True
        channel.next_ready, stalled = stalled, channel
    elif channel.taken < channel.arrived or channel.taken == channel.end or channel.peer.error:
        mark_ready(channel)
    unlock()
    if error and session:
        end_session(session)
        session.stream.wire = NULL  # it may be gone
        close_stream(&session.stream)
        free(session)
    return worked


cdef bint serve_all() noexcept nogil:
    """Under the server lock. A channel stays `is_ready`, and so keeps its place, until it has been attended to."""
    global stalled
    cdef bint worked = False
    cdef int index
    cdef (Channel *)[2] lists
    if not lock():
        return False
    for index in range(count):
        worked |= progress(fabrics[index])
    lists[0], lists[1] = ready, stalled
    poke(<i64 *>&ready, 0)
    stalled = NULL
    unlock()
    for index in range(2):
        while lists[index]:
            channel, lists[index] = lists[index], lists[index].next_ready
            worked |= attend(channel)
    return worked


cdef i64 before_sleep(pollfd *descriptors, i64 idle) noexcept nogil:
    cdef i64 limit = FOREVER, nap = min(max(idle // 8, <i64>SHORTEST_NAP), <i64>LONGEST_NAP)
    cdef int index
    poke(&agent, pthread_self())
    if is_in_use():
        return STAND_BACK
    if not lock():
        return FOREVER
    if is_in_use():  # by the thread that has just held the lock
        unlock()
        return STAND_BACK
    if stalled or owing:
        limit = nap
    for index in range(count):
        fabric = fabrics[index]
        if fabric.endpoint == NULL:
            continue
        descriptors[index].fd = fabric.fd
        if fabric.fd >= 0 and fabric.fabric.ops.trywait(fabric.fabric, &fabric.completions, 1):
            limit = 0
        elif limit and (fabric.fd < 0 or fabric.waiting or fabric.backs_off):
            limit = nap
    if limit == FOREVER and now() - peek(&used) < STAND_BACK:
        limit = STAND_BACK  # so that a program that uses the fabric often needn't wake us each time
    poke(&sleeps_deeply, limit == FOREVER)
    unlock()
    return limit


cdef int serve_too(Fabric *fabric) except -1:
    """From now on, for as long as the process runs. The agent must be running."""
    global count
    assert count < MOST_FABRICS
    if not count:
        watch_uses(after_use)
    if lock():
        fabrics[count] = fabric
        count += 1
        unlock()
    watch(Fabrics(serve_all, has_ready, is_in_use, before_sleep))
    return 0
