"""The origin's end of a link: one ordered stream of requests to another process, and the replies to them.

Requests are batched. A batch leaves when it is large, when someone waits, or at the agent's next tick. The thread
that waits reads the replies itself, so a round trip involves no thread of this process but that one.
"""

import os

cimport cython
from cpython.ref cimport Py_XDECREF, Py_XINCREF
from libc.errno cimport ENOMEM, EPROTO
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memset
from posix.unistd cimport write

from osc_rdma._datatypes.layout cimport copy, unpack
from osc_rdma._memory.segments cimport forked_flag
from osc_rdma._system.atomics cimport acquire, compare_swap, exchange, load, peek, poke, release
from osc_rdma._system.linux cimport POLLIN, POLLOUT, sched_getcpu, sched_yield
from osc_rdma._system.wait cimport Waiter, begin, end, pause, stay_awake
from osc_rdma._transports.messages.format cimport (
    ACKNOWLEDGE, FETCH, FOLLOWED, GOODBYE, PULLED, REJECTED, REQUEST_ACCUMULATE, REQUEST_NOTHING, Reply, padded,
    replies_of, requests_of,
)
from osc_rdma._transports.messages.port cimport wake
from osc_rdma._transports.messages.stream cimport (
    CLOSED, close_stream, consume, fill_sink, has_rings, is_flushed, open_rings, open_socket, open_wire, peek_record,
    push, reserve_buffered, reserve_in_ring,
)

from osc_rdma._system.errors import lost

cdef enum:
    ASK_EVERY = 64
    LOW_WATER = 16
    EAGER = 1024         # a larger record waits for room in the ring, and is not copied to the pending list
    RING_BATCH = 2048    # bytes
    RING_REPLIES = 8192  # bytes, which the target can be gathering while we make the next requests
    SOCKET_BATCH = 16384
    UNFINISHED_BATCH = 131072  # amid a transfer of many fragments, which would take a system call for every few
    TURNS_BEFORE_WAKING = 24  # a target that is between two waits of its own will be back sooner than its agent

cdef LinkState *links = NULL
cdef i64 links_lock = 0  # between the thread that has the GIL and the agent
cdef Ticker ticker = Ticker(0, 0, -1)


cdef Ticker *ticker_state() noexcept nogil:
    return &ticker


cdef inline void lock(LinkState *link) noexcept nogil:
    while compare_swap(&link.lock, 0, 1):
        sched_yield()


cdef inline void unlock(LinkState *link) noexcept nogil:
    release(&link.lock, 0)


cdef inline bint send_batch(LinkState *link) noexcept nogil:
    link.last, link.asked_for = NULL, 0
    cdef bint moved = push(&link.stream)
    link.must_wake |= moved and link.port != NULL
    return moved


cdef inline void wake_target(LinkState *link) noexcept nogil:
    if link.port == NULL:
        return
    link.must_wake = False
    cdef i64 cpu = sched_getcpu() + 1
    if peek(&link.slot.origin_cpu) != cpu:
        poke(&link.slot.origin_cpu, cpu)
    wake(link.port, link.pipe)


cdef inline void acknowledge(LinkState *link, i64 number) noexcept nogil:
    while link.answered < link.added and link.expected[link.answered % CREDITS].number <= number:
        release(&link.answered, link.answered + 1)  # pairs with the acquire in `release_owners`
    release(&link.acknowledged, number)  # pairs with the acquire in `wait_for`, when the agent has read the reply


cdef Request *rejection_of(LinkState *link, i64 key) noexcept nogil:
    cdef i64 index
    for index in range(link.rejection_count):
        if link.rejections[index].key == key:
            return &link.rejections[index]
    return NULL


cdef void remember_rejection(LinkState *link, const Request *request, i64 number) noexcept nogil:
    cdef i64 key = OFFERS if request.flags & PULLED and request.kind != REQUEST_ACCUMULATE else request.key
    if request.flags & FOLLOWED:
        key = OFFERS - number
    elif rejection_of(link, key):
        return
    cdef Request *grown = <Request *>realloc(link.rejections, (link.rejection_count + 1) * sizeof(Request))
    if grown == NULL:
        link.stream.error = ENOMEM
        return
    link.rejections = grown
    grown[link.rejection_count] = request[0]
    grown[link.rejection_count].key = key
    link.rejection_count += 1


cdef inline Expected *expected_for(LinkState *link, const Reply *reply) noexcept nogil:
    """The request that waits for this reply's data; null if none does."""
    cdef i64 index
    cdef Expected *expected
    for index in range(link.answered, link.added):
        expected = &link.expected[index % CREDITS]
        if expected.number >= reply.number:
            return expected if expected.number == reply.number and expected.size == reply.size else NULL
    return NULL


cdef bint read_replies(LinkState *link) noexcept nogil:
    cdef Stream *stream = &link.stream
    cdef const char *record
    cdef Expected *expected
    cdef Reply reply
    cdef i64 size
    cdef bint moved = False
    stream.readable = True
    while not stream.error:
        if stream.sink_left:
            moved |= fill_sink(stream)
            if stream.sink_left:
                break
            acknowledge(link, link.sinking)
        record = peek_record(stream, sizeof(Reply))
        if record == NULL:
            break
        reply = (<const Reply *>record)[0]
        expected = expected_for(link, &reply) if reply.size > 0 else NULL
        if not link.acknowledged <= reply.number <= link.sent or not (expected or REJECTED <= reply.size <= 0):
            stream.error = EPROTO
            break
        if expected and expected.streamed:
            consume(stream, sizeof(Reply))
            stream.sink, stream.sink_left, link.sinking = <char *>expected.result.address, reply.size, reply.number
            continue
        size = sizeof(Reply) + (sizeof(Request) if reply.size == REJECTED else padded(reply.size))
        record = peek_record(stream, size)
        if record == NULL:
            break
        if reply.size == REJECTED:
            remember_rejection(link, <const Request *>(record + sizeof(Reply)), reply.number)
        elif expected and expected.result.shape:
            unpack(&expected.result, record + sizeof(Reply), reply.size)
        elif expected:
            copy(<char *>expected.result.address, record + sizeof(Reply), reply.size)
        consume(stream, size)
        acknowledge(link, reply.number)
        moved = True
    return moved


cdef bint move_along(LinkState *link) noexcept nogil:
    lock(link)
    cdef bint moved = not is_flushed(&link.stream) and send_batch(link)
    moved |= read_replies(link)
    unlock(link)
    return moved


cdef inline bint has_work(LinkState *link) noexcept nogil:
    return not link.stream.error and (not is_flushed(&link.stream) or link.must_wake or link.acknowledged < link.asked)


cdef bint tick() noexcept nogil:
    """Move along the links that their owners have left alone since the last tick. Say whether any has work left."""
    if compare_swap(&links_lock, 0, 1):
        return True
    cdef LinkState *link = links
    cdef bint unfinished = False
    while link:
        if peek(&link.waiters) or compare_swap(&link.lock, 0, 1):
            unfinished = True
        else:
            if has_work(link):
                unfinished = True
                send_batch(link)
                if link.seen_by_agent == link.sent:
                    read_replies(link)
                wake_target(link)
            link.seen_by_agent = link.sent
            unlock(link)
        link = link.next
    release(&links_lock, 0)
    return unfinished


@cython.final
@cython.no_gc_clear
cdef class Link:
    """Serves all windows, and closes with its last reference. A failure is final: nothing is ever sent again."""

    def __cinit__(self):
        self.state = <LinkState *>calloc(1, sizeof(LinkState))
        if self.state:
            self.state.expected = <Expected *>malloc(CREDITS * sizeof(Expected))
        if self.state == NULL or self.state.expected == NULL:
            raise MemoryError("no memory for a link")
        self.state.stream.fd = -1

    def __dealloc__(self):
        cdef LinkState *link = self.state
        if link == NULL or forked_flag()[0]:
            return
        withdraw(link)
        if link.stream.fd >= 0:
            say_goodbye(link)
        if link.stream.fragment:  # it has been opened
            send_batch(link)
        close_stream(&link.stream)
        link.answered = link.added
        release_owners(link)
        free(link.expected)
        free(link.rejections)
        free(link)

    @staticmethod
    def over_socket(int fd):
        cdef Link link = Link()
        if not open_socket(&link.state.stream, fd):
            raise MemoryError("no memory for a link")
        return publish(link)

    @staticmethod
    def over_rings(Berth claim not None):
        cdef Link link = Link()
        cdef LinkState *state = link.state
        cdef i64 capacity = claim.port.capacity
        link.rings = claim
        state.port, state.pipe, state.slot = claim.port, claim.pipe, <Slot *>claim.slot_memory.address
        open_rings(&state.stream, requests_of(state.slot), replies_of(state.slot, capacity), capacity)
        return publish(link)

    @property
    def descriptor(self):
        return self.state.stream.fd

    def failure(self):
        """Why the link is broken, or None."""
        move_along(self.state)
        cdef int error = self.state.stream.error
        return None if not error else "it closed the connection" if error == CLOSED else os.strerror(error)

    def fail(self, int error):
        lock(self.state)
        self.state.stream.error = self.state.stream.error or error
        unlock(self.state)

    cdef Request *claim(self, i64 size, Progress progress, int rank) except NULL:
        """Wait for a credit and for room. The link is then locked until `commit`."""
        cdef LinkState *link = self.state
        cdef Waiter waiter
        cdef Request *request = try_claim(link, size)
        if request:
            return request
        start_waiting(link, &waiter)
        try:
            while request == NULL:
                step(self, &waiter, progress, rank, -1)
                request = try_claim(link, size)
        finally:
            stop_waiting(link, &waiter)
        return request

    cdef Expected *expect(self, PyObject *owner, i64 size) noexcept:
        """Hold `owner` until the claimed request is acknowledged. Its reply has `size` bytes."""
        cdef Expected *expected = &self.state.expected[self.state.added % CREDITS]
        expected.number, expected.size, expected.streamed, expected.owner = self.state.sent + 1, size, False, owner
        Py_XINCREF(owner)
        self.state.added += 1
        self.state.asked_for += size
        return expected

    cdef i64 commit(self, Request *request, i64 size) noexcept:
        """Finish the claimed request, and return its number."""
        cdef LinkState *link = self.state
        cdef Stream *stream = &link.stream
        link.sent += 1
        cdef i64 number = link.sent
        if number - link.asked >= ASK_EVERY or number - link.acknowledged > CREDITS - LOW_WATER:
            request.flags |= ACKNOWLEDGE
        if request.flags & (ACKNOWLEDGE | FETCH):
            link.asked = number
        link.last = request
        if request.kind <= REQUEST_ACCUMULATE:
            if request.key != link.data_key:
                link.data_key, link.other_data = request.key, link.newest_data
            link.newest_data = number
        cdef i64 batch = UNFINISHED_BATCH if link.more_follows and not has_rings(stream) else SOCKET_BATCH
        link.more_follows = False
        cdef bint fills_ring = has_rings(stream) and (
            stream.written - stream.published >= RING_BATCH or link.asked_for >= RING_REPLIES
        )
        if stream.body_left or stream.outgoing.end >= batch or fills_ring:
            if not has_rings(stream) and (size >= SOCKET_BATCH or stream.outgoing.end >= UNFINISHED_BATCH):
                with nogil:
                    send_batch(link)
                    unlock(link)
                keep_ticking()
                return number
            send_batch(link)
            wake_target(link)
        unlock(link)
        keep_ticking()
        return number

    cdef void send(self) noexcept:
        lock(self.state)
        send_batch(self.state)
        wake_target(self.state)
        unlock(self.state)

    cdef int request_acknowledgement(self, i64 number, Progress progress, int rank) except -1:
        """See that the request of this number will be acknowledged. The question rides on the batch, if it can."""
        cdef LinkState *link = self.state
        cdef Request *request
        if link.asked < number:
            lock(link)
            if link.last:
                link.last.flags |= ACKNOWLEDGE
                link.asked = link.sent
            unlock(link)
        if link.asked < number:
            request = self.claim(sizeof(Request), progress, rank)
            request.kind, request.flags = REQUEST_NOTHING, ACKNOWLEDGE
            self.commit(request, 0)
        return 0

    cdef int wait_for(self, i64 number, Progress progress, int rank) except -1:
        """Wait until the target has served the request of this number."""
        cdef LinkState *link = self.state
        cdef Waiter waiter
        if acquire(&link.acknowledged) < number:
            self.request_acknowledgement(number, progress, rank)
            start_waiting(link, &waiter)
            try:
                while not step(self, &waiter, progress, rank, number):
                    pass
            finally:
                stop_waiting(link, &waiter)
        release_owners(link)
        return 0

    cdef bint has_served(self, i64 number, int rank) except -1:
        """One turn of `wait_for`, for a request whose acknowledgement has been asked for."""
        cdef LinkState *link = self.state
        if acquire(&link.acknowledged) < number:
            turn(link)
        if acquire(&link.acknowledged) >= number:
            release_owners(link)
            return True
        if link.stream.error:
            raise lost(rank, self.failure())
        if link.port:
            self.send()
        return False

    cdef bint take_followed(self, i64 first, i64 last, Request *request) noexcept:
        """Whether any of the followed requests with these numbers was refused."""
        cdef bint found = False
        while self.state.rejection_count and first <= last:
            found |= self.take_rejection(OFFERS - last, request)
            last -= 1
        return found

    cdef bint has_rejection(self, i64 key) noexcept:
        """While a request is claimed."""
        return rejection_of(self.state, key) != NULL

    cdef bint take_rejection(self, i64 key, Request *request) noexcept:
        cdef LinkState *link = self.state
        if not link.rejection_count:
            return False
        lock(link)
        cdef Request *found = rejection_of(link, key)
        if found:
            link.rejection_count -= 1
            request[0] = found[0]
            found[0] = link.rejections[link.rejection_count]
        unlock(link)
        return found != NULL


cdef Link link_over_wire(Wire *wire):
    """The link closes the wire."""
    cdef Link link = Link()
    if not open_wire(&link.state.stream, wire):
        raise MemoryError("no memory for a link")
    return publish(link)


cdef inline void lock_links() noexcept nogil:
    while compare_swap(&links_lock, 0, 1):
        sched_yield()


cdef Link publish(Link link):
    global links
    lock_links()
    link.state.next, links = links, link.state
    release(&links_lock, 0)
    return link


cdef void withdraw(LinkState *link) noexcept nogil:
    cdef LinkState **place = &links
    lock_links()
    while place[0] and place[0] != link:
        place = &place[0].next
    if place[0]:
        place[0] = link.next
    release(&links_lock, 0)


cdef void say_goodbye(LinkState *link) noexcept nogil:
    """Without it, the target would take the closed connection for the loss of this process."""
    read_replies(link)  # closing a socket with unread data would reset it
    cdef Request *request = NULL if link.stream.error else <Request *>reserve_buffered(&link.stream, sizeof(Request))
    if request:
        memset(request, 0, sizeof(Request))
        request.kind, request.flags = REQUEST_NOTHING, GOODBYE


cdef inline void keep_ticking() noexcept nogil:
    if peek(&ticker.busy):
        return
    # The agent clears `busy` before each tick, and stops only if a tick finds nothing and `busy` is still clear.
    exchange(&ticker.busy, 1)
    if not load(&ticker.ticking) and not exchange(&ticker.ticking, 1):
        write(ticker.pipe, b"t", 1)


cdef inline void release_owners(LinkState *link) noexcept:
    while link.released < acquire(&link.answered):
        link.released += 1  # first: dropping a reference may run code that comes back here
        Py_XDECREF(link.expected[(link.released - 1) % CREDITS].owner)


cdef inline Request *try_claim(LinkState *link, i64 size) noexcept:
    cdef Stream *stream = &link.stream
    cdef char *record = NULL
    release_owners(link)
    lock(link)
    if link.sent - link.acknowledged < CREDITS and link.added - link.released < CREDITS and not stream.error:
        if has_rings(stream) and stream.outgoing.start == stream.outgoing.end:
            record = reserve_in_ring(stream, size)
        if record == NULL and (not has_rings(stream) or size <= EAGER):
            record = reserve_buffered(stream, size)
    if record == NULL:
        unlock(link)
        return NULL
    (<i64 *>(record + size - 8))[0] = 0  # padding carries no stale bytes
    memset(record, 0, sizeof(Request))
    return <Request *>record


cdef inline void start_waiting(LinkState *link, Waiter *waiter) noexcept:
    begin(waiter, &link.slot.bell if link.slot else NULL)
    waiter.fd = link.stream.wire.fd if link.stream.wire else link.stream.fd
    poke(&link.waiters, link.waiters + 1)


cdef inline void stop_waiting(LinkState *link, Waiter *waiter) noexcept:
    poke(&link.waiters, link.waiters - 1)
    end(waiter)


cdef inline bint turn(LinkState *link) noexcept:
    if not (link.stream.sink_left or link.stream.body_left):
        return move_along(link)
    with nogil:
        return move_along(link)


cdef int step(Link self, Waiter *waiter, Progress progress, int rank, i64 number) except -1:
    """One turn of a wait. Return whether request `number` is served; with no number, return after any progress."""
    cdef LinkState *link = self.state
    cdef bint moved = turn(link)
    if 0 <= number <= acquire(&link.acknowledged):
        return True
    if link.stream.error:
        raise lost(rank, self.failure())
    if link.port and (waiter.turns >= TURNS_BEFORE_WAKING or progress.oversubscribed):
        lock(link)
        wake_target(link)
        unlock(link)
    if moved:
        stay_awake(waiter)
    if not moved or number >= 0:
        waiter.events = POLLIN if link.stream.wire or is_flushed(&link.stream) else POLLIN | POLLOUT
        pause(waiter, progress, rank)
    return False
