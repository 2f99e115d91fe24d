"""The target's side of `tcp`: accept connections, check their proofs, and serve those that pass.

All of it runs under the server lock. Until its proof is checked, a connection has no buffers and nothing else is read.
"""

from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EACCES, EAGAIN, EINTR, EMFILE, ENFILE, ENOBUFS, ENOMEM, EPERM, errno
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.time cimport CLOCK_MONOTONIC, itimerspec
from posix.unistd cimport close

from osc_rdma._system.atomics cimport i64, now, poke, release
from osc_rdma._system.linux cimport (
    EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLIN, EPOLLOUT, MSG_DONTWAIT, MSG_NOSIGNAL,
    SOCK_CLOEXEC, SOCK_NONBLOCK, accept4, epoll_create1, epoll_ctl, epoll_event, epoll_wait, fill_randomly,
    pthread_atfork, recv, send,
)
from osc_rdma._transports.messages.authentication cimport BY_ORIGIN, BY_TARGET, Block, block_of, is_same, prove
from osc_rdma._transports.messages.exposures cimport lock_out_servers, stop_serving
from osc_rdma._transports.messages.server cimport FOR_LOCK, FOR_ROOM, RUNNING, Session, end_session, serve
from osc_rdma._transports.messages.stream cimport CLOSED, close_stream, describe, open_stream

cdef extern from "<sys/timerfd.h>" nogil:
    enum: TFD_CLOEXEC
    int timerfd_create(int clock, int flags)
    int timerfd_settime(int fd, int flags, const itimerspec *value, itimerspec *old)

cdef enum:
    MOST_UNPROVEN = 256
    MOST_LISTENERS = 32
    MOST_BREAKS = 256  # remembered
    EVENTS = 32
    FAVOURED_TURNS = 128
    ALL_EVERY = 8      # turns

cdef i64 PATIENCE = 5_000_000_000  # nanoseconds, for a proof
cdef i64 SWEEP_EVERY = 200_000_000


cdef struct Connection:
    Session session
    Block challenge
    Block[2] answer  # a nonce, whose low word names the origin, and a proof
    i64 received     # bytes of the answer
    i64 accepted     # when; zero once proven
    unsigned events
    Connection *next
    Connection **place  # what points to it


cdef struct Break:
    uint64_t origin
    int error


epoll = -1
cdef int unproven = 0
cdef Connection *connections = NULL  # newest first
cdef Connection *favourite = NULL    # the last to have work
cdef i64 favoured_turns = 0
cdef Block secret
cdef int[MOST_LISTENERS] listeners
cdef int listener_count = 0
cdef Break[MOST_BREAKS] breaks
cdef i64 break_count = 0
cdef int spare = -1  # given up for a moment, to tell a caller that no descriptor is left
cdef int timer = -1  # announces sweeps: the agent may have gone to sleep before a waiting thread made one necessary
cdef bint sweep_planned = False
cdef bint not_accepting = False  # the listeners rest until the next sweep


cdef int subscribe(int action, int fd, unsigned events, void *subject) noexcept nogil:
    """The subject is a connection, a place among the listeners, or null for the timer."""
    cdef epoll_event event
    event.events, event.data.ptr = events, subject
    return epoll_ctl(epoll, action, fd, &event)


cdef int checked(int result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result


def listen(int fd, bytes key):
    """Take over a listening socket, whose connections inherit its options. If this raises, it may be called again."""
    global listener_count, secret, timer
    if listener_count == MOST_LISTENERS:
        raise OSError(f"more than {MOST_LISTENERS} addresses to listen on")
    if epoll < 0:
        release(&epoll, checked(epoll_create1(EPOLL_CLOEXEC)))
        pthread_atfork(lock_out_servers, stop_serving, close_in_child)
    if timer < 0:
        timer = checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC))
    if not listener_count:
        secret = block_of(key)
        checked(keep_spare())
    lock_out_servers()
    subscribe(EPOLL_CTL_ADD, timer, EPOLLIN, NULL)  # refused if it is there already
    listeners[listener_count] = fd
    cdef int result = subscribe(EPOLL_CTL_ADD, fd, EPOLLIN, &listeners[listener_count])
    listener_count += result == 0
    stop_serving()
    checked(result)


def failure_from(uint64_t origin):
    """Why a connection from this origin ended, or None if none has. What it had sent may be lost."""
    cdef i64 index
    cdef int error = 0
    lock_out_servers()
    for index in range(min(break_count, <i64>MOST_BREAKS)):
        if breaks[index].origin == origin:
            error = breaks[index].error
    stop_serving()
    return describe(error)


cdef void close_in_child() noexcept nogil:
    """A child that kept the sockets open would make its dead parent look merely stopped."""
    global connections, epoll, listener_count
    while connections:
        close(connections.session.stream.fd)
        connections = connections.next
    while listener_count:
        listener_count -= 1
        close(listeners[listener_count])
    epoll = -1  # it is the parent's too
    stop_serving()


cdef void drop(Connection *connection) noexcept nogil:
    global break_count, favourite, favoured_turns, unproven
    cdef Session *session = &connection.session
    if connection == favourite:
        favourite, favoured_turns = NULL, 0
    connection.place[0] = connection.next
    if connection.next:
        connection.next.place = connection.place
    cdef bint was_used = session.served or session.stream.incoming.end  # unlike one that lost the race of addresses
    if was_used and not session.said_goodbye:
        breaks[break_count % MOST_BREAKS] = Break(connection.answer[0].low, session.stream.error or CLOSED)
        break_count += 1
    unproven -= connection.accepted != 0
    poke(&sessions, sessions - (connection.accepted == 0))
    poke(&stalled, stalled - (session.stall == FOR_LOCK))
    end_session(session)
    subscribe(EPOLL_CTL_DEL, session.stream.fd, 0, NULL)  # a child may have the socket open until its `exec`
    close_stream(&session.stream)
    free(connection)


cdef void set_not_accepting(bint value) noexcept nogil:
    global not_accepting
    cdef int index
    not_accepting = value
    for index in range(listener_count):
        subscribe(EPOLL_CTL_MOD, listeners[index], 0 if not_accepting else EPOLLIN, &listeners[index])


cdef int keep_spare() noexcept nogil:
    global spare
    if spare < 0:
        spare = open("/", O_RDONLY | O_CLOEXEC)
    return spare


cdef inline bint send_block(int fd, const Block *block) noexcept nogil:
    return send(fd, block, sizeof(Block), MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof(Block)


cdef bint refuse(int listener) noexcept nogil:
    """Send a challenge of zeros, which says that no descriptor is left. Unanswered, a caller would wait for ever."""
    global spare
    cdef Block zeros = Block(0, 0)
    if spare < 0:
        return False
    close(spare)
    spare = -1
    cdef int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)
    if fd >= 0:
        send_block(fd, &zeros)
        close(fd)
    keep_spare()
    return fd >= 0


cdef void accept(int listener) noexcept nogil:
    global connections, unproven
    cdef int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)
    if fd < 0:
        if errno not in (EMFILE, ENFILE, ENOBUFS, ENOMEM, EPERM, EACCES):  # any other concerns that one caller
            return
        # Silent connections may be what holds the descriptors: the next sweep frees those.
        if not ((errno == EMFILE or errno == ENFILE) and not unproven and refuse(listener)):
            set_not_accepting(True)
        return
    cdef Connection *connection = <Connection *>calloc(1, sizeof(Connection))
    if connection == NULL:
        close(fd)
        return
    connection.session.stream.fd, connection.place = fd, &connections
    connection.accepted, connection.events, connection.next = now(), EPOLLIN, connections
    if connections:
        connections.place = &connection.next
    connections = connection
    unproven += 1
    if not (
        fill_randomly(&connection.challenge, sizeof(Block))
        and send_block(fd, &connection.challenge)
        and subscribe(EPOLL_CTL_ADD, fd, EPOLLIN, connection) == 0
    ):
        drop(connection)


cdef bint check_proof(Connection *connection) noexcept nogil:
    """False if the connection must go."""
    global unproven
    cdef int fd = connection.session.stream.fd
    cdef Block *answer = connection.answer
    cdef i64 missing = 2 * sizeof(Block) - connection.received
    cdef i64 count = recv(fd, <char *>answer + connection.received, missing, MSG_DONTWAIT)
    if count <= 0:
        return count < 0 and (errno == EAGAIN or errno == EINTR)
    connection.received += count
    if count < missing:
        return True
    cdef Block expected = prove(secret, connection.challenge, answer[0], BY_ORIGIN)
    if not is_same(&expected, &answer[1]):
        return False
    cdef Block ours = prove(secret, connection.challenge, answer[0], BY_TARGET)
    if not (open_stream(&connection.session.stream, fd, NULL) and send_block(fd, &ours)):
        return False
    connection.accepted, connection.session.stream.peeks = 0, True
    unproven -= 1
    poke(&sessions, sessions + 1)
    return True


cdef bint attend(Connection *connection) noexcept nogil:
    global favourite, favoured_turns
    cdef Session *session = &connection.session
    poke(&stalled, stalled - (session.stall == FOR_LOCK))
    cdef bint worked = serve(session)
    poke(&stalled, stalled + (session.stall == FOR_LOCK))
    if session.stream.error:
        drop(connection)
        return worked
    if worked:
        favourite, favoured_turns = connection, FAVOURED_TURNS + 1 if connection == favourite else 0
    cdef unsigned events = EPOLLOUT if session.stall == FOR_ROOM else 0 if session.stall == FOR_LOCK else EPOLLIN
    if events != connection.events:
        connection.events = events
        subscribe(EPOLL_CTL_MOD, session.stream.fd, events, connection)
    return worked


cdef bint answer_event(Connection *connection) noexcept nogil:
    if connection.accepted:
        if not check_proof(connection):
            drop(connection)
        return False
    if connection.session.stall == FOR_LOCK:  # it asked for no event, so this is a hang-up, which would keep coming
        drop(connection)
        return False
    return attend(connection)


cdef bint retry_stalled() noexcept nogil:
    cdef Connection *rest = connections
    cdef bint worked = False
    while rest:
        connection, rest = rest, rest.next
        if connection.session.stall == FOR_LOCK:
            worked |= attend(connection)
    return worked


cdef void sweep() noexcept nogil:
    """Drop the silent connections: when their time is up, or when there are too many."""
    cdef Connection *rest = connections
    cdef i64 overdue = now() - (SWEEP_EVERY if not_accepting else PATIENCE), silent = 0
    while rest:
        connection, rest = rest, rest.next
        silent += connection.accepted != 0
        if connection.accepted and (connection.accepted < overdue or silent > MOST_UNPROVEN):
            drop(connection)
    keep_spare()
    if not_accepting:
        set_not_accepting(False)


cdef void plan_sweep(bint wanted) noexcept nogil:
    """This also takes back an expiry that has been announced."""
    global sweep_planned
    cdef itimerspec once
    memset(&once, 0, sizeof(once))
    once.it_value.tv_nsec = SWEEP_EVERY if wanted else 0
    timerfd_settime(timer, 0, &once, NULL)
    sweep_planned = wanted


cdef bint serve_sockets() noexcept nogil:
    """A connection that had work twice in a row is read directly for a while, which saves a system call a request.

    The others are looked at after each of its requests, and every few turns.
    """
    global favoured_turns
    if favoured_turns:
        favoured_turns -= 1
        if favoured_turns % ALL_EVERY and favourite.session.stall == RUNNING:
            return attend(favourite)
    return serve_events()


cdef bint serve_events() noexcept nogil:
    cdef epoll_event[EVENTS] events
    cdef void *subject
    cdef int index
    cdef bint worked = False, due = False
    for index in range(epoll_wait(epoll, events, EVENTS, 0)):
        subject = events[index].data.ptr
        if subject == NULL:
            due = True
        elif <size_t>subject - <size_t>&listeners[0] < sizeof(listeners):
            accept((<int *>subject)[0])
        else:
            worked |= answer_event(<Connection *>subject)
    # Only now may other connections go: the events above point to them.
    if stalled:
        worked |= retry_stalled()
    if due or unproven > MOST_UNPROVEN:
        sweep()
    if due or (not sweep_planned and (unproven or not_accepting)):
        plan_sweep(unproven or not_accepting)
    return worked
