"""The target's side of `tcp`: accept connections, check their proofs, and serve those that pass.

All of it runs under the server lock.
"""

import os

from libc.errno cimport EAGAIN, ECONNABORTED, EINTR, EPERM, errno
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from osc_rdma._system.atomics cimport i64, now
from osc_rdma._system.linux cimport (
    EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLIN, EPOLLOUT, MSG_DONTWAIT, MSG_NOSIGNAL,
    SOCK_CLOEXEC, SOCK_NONBLOCK, accept4, epoll_create1, epoll_ctl, epoll_event, epoll_wait, getrandom, send,
)
from osc_rdma._transports.messages.exposures cimport lock_out_servers, stop_serving
from osc_rdma._transports.messages.proof cimport BY_ORIGIN, BY_TARGET, Block, prove
from osc_rdma._transports.messages.server cimport FOR_LOCK, FOR_ROOM, Session, end_streaming, serve
from osc_rdma._transports.messages.stream cimport close_stream, consume, open_socket, peek_record
from posix.unistd cimport close

cdef enum:
    MOST_UNPROVEN = 256
    MOST_LISTENERS = 32
    EVENTS = 32

cdef i64 PATIENCE = 5_000_000_000  # nanoseconds, for a proof
cdef i64 SWEEP_EVERY = 200_000_000


cdef struct Connection:
    Session session
    Block challenge
    i64 deadline  # zero once proven
    unsigned events
    Connection *next
    Connection *previous


cdef Sockets state = Sockets(-1, 0, 0, 0)
cdef Connection *connections = NULL  # newest first
cdef Block secret
cdef int[MOST_LISTENERS] listeners
cdef int listener_count = 0
cdef bint deaf = False  # out of descriptors: the listeners rest until the next sweep
cdef i64 next_sweep = 0


cdef Sockets *sockets_state() noexcept nogil:
    return &state


cdef int watch(int action, int fd, unsigned events, Connection *connection) noexcept nogil:
    cdef epoll_event event
    event.events, event.data.ptr = events, connection
    return epoll_ctl(state.epoll, action, fd, &event)


def listen(int fd, bytes key):
    """Take over a listening socket. Its connections inherit its options."""
    global listener_count
    if listener_count == MOST_LISTENERS:
        raise OSError(f"more than {MOST_LISTENERS} addresses to listen on")
    cdef int epoll = state.epoll if state.epoll >= 0 else epoll_create1(EPOLL_CLOEXEC)
    if epoll < 0:
        raise OSError(errno, os.strerror(errno))
    lock_out_servers()
    memcpy(&secret, <char *>key, sizeof(Block))
    state.epoll, listeners[listener_count] = epoll, fd
    listener_count += 1
    cdef int error = errno if watch(EPOLL_CTL_ADD, fd, EPOLLIN, NULL) else 0
    stop_serving()
    if error:
        raise OSError(error, os.strerror(error))


cdef void drop(Connection *connection) noexcept nogil:
    global connections
    if connection.previous:
        connection.previous.next = connection.next
    else:
        connections = connection.next
    if connection.next:
        connection.next.previous = connection.previous
    state.unproven -= connection.deadline != 0
    state.sessions -= connection.deadline == 0
    state.stalled -= connection.session.stall == FOR_LOCK
    end_streaming(&connection.session)
    watch(EPOLL_CTL_DEL, connection.session.stream.fd, 0, NULL)  # a forked child may keep the socket open
    close_stream(&connection.session.stream)
    free(connection)


cdef void watch_listeners(unsigned events) noexcept nogil:
    cdef int index
    for index in range(listener_count):
        watch(EPOLL_CTL_MOD, listeners[index], events, NULL)


cdef void accept(int listener) noexcept nogil:
    global connections, deaf
    cdef int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)
    if fd < 0:
        if errno != EAGAIN and errno != EINTR and errno != ECONNABORTED and not deaf:
            deaf = True
            state.unproven += 1  # keeps the sweeps coming
            watch_listeners(0)
        return
    cdef Connection *connection = <Connection *>calloc(1, sizeof(Connection))
    if connection == NULL:
        close(fd)
        return
    connection.deadline, connection.events, connection.next = now() + PATIENCE, EPOLLIN, connections
    if connections:
        connections.previous = connection
    connections = connection
    state.unproven += 1
    if not (
        open_socket(&connection.session.stream, fd)
        and getrandom(&connection.challenge, sizeof(Block), 0) == sizeof(Block)
        and send(fd, &connection.challenge, sizeof(Block), MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof(Block)
        and watch(EPOLL_CTL_ADD, fd, EPOLLIN, connection) == 0
    ):
        drop(connection)


cdef void check_proof(Connection *connection) noexcept nogil:
    cdef Block[2] answer  # a nonce and a proof
    connection.session.stream.readable = True
    cdef const char *received = peek_record(&connection.session.stream, sizeof(answer))
    if received == NULL:
        return
    memcpy(answer, received, sizeof(answer))
    consume(&connection.session.stream, sizeof(answer))
    cdef Block expected = prove(secret, connection.challenge, answer[0], BY_ORIGIN)
    cdef Block ours = prove(secret, connection.challenge, answer[0], BY_TARGET)
    if (
        (expected.low ^ answer[1].low) | (expected.high ^ answer[1].high)
        or send(connection.session.stream.fd, &ours, sizeof(Block), MSG_DONTWAIT | MSG_NOSIGNAL) != sizeof(Block)
    ):
        connection.session.stream.error = EPERM
        return
    connection.deadline = 0
    state.unproven -= 1
    state.sessions += 1


cdef bint attend(Connection *connection) noexcept nogil:
    cdef Session *session = &connection.session
    cdef bint worked = False
    if connection.deadline:
        check_proof(connection)
    else:
        state.stalled -= session.stall == FOR_LOCK
        worked = serve(session)
        state.stalled += session.stall == FOR_LOCK
    if session.stream.error:
        drop(connection)
        return worked
    cdef unsigned events = EPOLLOUT if session.stall == FOR_ROOM else 0 if session.stall == FOR_LOCK else EPOLLIN
    if events != connection.events:
        connection.events = events
        watch(EPOLL_CTL_MOD, session.stream.fd, events, connection)
    return worked


cdef bint sweep() noexcept nogil:
    """Retry the stalled connections, and drop the silent ones: when their time is up, or when there are too many."""
    global deaf, next_sweep
    cdef Connection *connection = connections
    cdef Connection *following
    cdef i64 time = now(), unproven = 0
    cdef bint worked = False, due = time >= next_sweep
    if not (due or state.stalled or state.unproven > MOST_UNPROVEN):
        return False
    if due:
        next_sweep = time + SWEEP_EVERY
    if due and deaf:
        deaf = False
        state.unproven -= 1
        watch_listeners(EPOLLIN)
    while connection:
        following = connection.next
        unproven += connection.deadline != 0
        if connection.deadline and (connection.deadline < time or unproven > MOST_UNPROVEN):
            drop(connection)
        elif connection.session.stall == FOR_LOCK:
            worked |= attend(connection)
        connection = following
    return worked


cdef bint serve_sockets() noexcept nogil:
    cdef epoll_event[EVENTS] events
    cdef int index, listener
    cdef bint worked = False
    for index in range(epoll_wait(state.epoll, events, EVENTS, 0)):
        if events[index].data.ptr:
            worked |= attend(<Connection *>events[index].data.ptr)
        else:
            for listener in listeners[:listener_count]:
                accept(listener)
    if state.stalled or state.unproven:
        worked |= sweep()
    return worked
